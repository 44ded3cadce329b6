"""Ragged and sparse tensors as the dense components that a server can feed and fetch."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import jax
import tensorflow as tf

from jax2tf._base.dtypes import assertion
from jax2tf._base.errors import ShapeError
from jax2tf._base.types import PyTree, Tensors

type Spec = tf.RaggedTensorSpec | tf.SparseTensorSpec


@dataclasses.dataclass(frozen=True)
class ComponentKey:
    """The last step of a component's path in a pytree."""

    name: str

    def __str__(self) -> str:
        return self.name


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class Composite:
    """A pytree of the components of a tensor of type `spec`: their specs, names or values.

    They are `values` and each level's `row_splits`, or `indices`, `values` and `dense_shape`.
    """

    spec: Spec
    components: Sequence[Any]

    def tree_flatten_with_keys(self) -> tuple[list[tuple[ComponentKey, Any]], Spec]:
        names = ["indices", "values", "dense_shape"]
        if self.is_ragged:
            levels = self.spec.ragged_rank
            splits = [f"row_splits_{level}" for level in range(levels)]
            names = ["values", *(splits if levels > 1 else ["row_splits"])]
        return list(zip(map(ComponentKey, names), self.components)), self.spec

    @classmethod
    def tree_unflatten(cls, spec: Spec, components: Sequence[Any]) -> Self:
        return cls(spec, list(components))

    @property
    def is_ragged(self) -> bool:
        return isinstance(self.spec, tf.RaggedTensorSpec)


def is_composite(node: object) -> bool:
    return isinstance(node, Composite)


def wholes(tree: PyTree) -> list[Any]:
    """The leaves of a pytree, with each `Composite` as one."""
    return jax.tree.leaves(tree, is_composite)


def refilled(tree: PyTree, leaves: Iterable[Any]) -> list[Any]:
    """The `wholes` of a pytree, with these leaves in place of its own."""
    return jax.tree.unflatten(jax.tree.structure(wholes(tree)), leaves)


def holds_composite(tree: PyTree) -> bool:
    return any(map(is_composite, wholes(tree)))


def described(spec: Spec) -> Composite | tf.TensorSpec:
    """The specs of an input's components."""
    if not spec.shape.rank:
        raise ShapeError(
            f"a {type(spec).__name__} in inputs needs a shape with at least one axis, such as "
            "[None, None]."
        )
    if isinstance(spec, tf.SparseTensorSpec):
        indices = tf.TensorSpec([None, spec.shape.rank], tf.int64)
        dense_shape = tf.TensorSpec([spec.shape.rank], tf.int64)
        return Composite(spec, [indices, tf.TensorSpec([None], spec.dtype), dense_shape])
    if not spec.ragged_rank:
        return tf.TensorSpec(spec.shape, spec.dtype)
    values = tf.TensorSpec([None, *spec.shape[spec.ragged_rank + 1 :]], spec.dtype)
    splits = tf.TensorSpec([None], spec.row_splits_dtype)
    return Composite(spec, [values, *[splits] * spec.ragged_rank])


def taken_apart(value: Any) -> Any:
    """A ragged or sparse tensor as a `Composite`, and anything else as it is."""
    if isinstance(value, tf.RaggedTensor):
        splits = value.nested_row_splits
        spec = tf.RaggedTensorSpec(value.shape, value.dtype, len(splits), splits[0].dtype)
        return Composite(spec, [value.flat_values, *splits])
    if isinstance(value, tf.SparseTensor):
        spec = tf.SparseTensorSpec(value.shape, value.dtype)
        return Composite(spec, [value.indices, value.values, value.dense_shape])
    return value


def assembled(node: Any) -> Any:
    """Undoes `taken_apart`. It trusts the components, and gives the tensor its spec's sizes."""
    if not isinstance(node, Composite):
        return node
    sizes = list(node.spec.shape) if node.spec.shape.rank else []
    if not node.is_ragged:
        indices, values, dense_shape = node.components
        if any(size is not None for size in sizes):
            known = [dense_shape[axis] if n is None else n for axis, n in enumerate(sizes)]
            dense_shape = tf.stack([tf.convert_to_tensor(n, tf.int64) for n in known])
        return tf.SparseTensor(indices, values, dense_shape)
    tensor, *levels = node.components
    for level, splits in reversed(list(enumerate(levels))):
        if sizes and level == 0 and sizes[0] is not None:
            splits = tf.ensure_shape(splits, [sizes[0] + 1])
        if sizes and sizes[level + 1] is not None:
            length = tf.constant(sizes[level + 1], splits.dtype)
            rows = tf.size(splits, splits.dtype) - 1
            tensor = tf.RaggedTensor.from_uniform_row_length(tensor, length, rows, validate=False)
        else:
            tensor = tf.RaggedTensor.from_row_splits(tensor, splits, validate=False)
    return tensor


def checked(node: Any, names: Any) -> Any:
    """A client's components, behind assertions that they make a tensor of their spec.

    `names` is the same node with the inputs' names. The components have their specs' shapes.
    """
    if not isinstance(node, Composite):
        return node
    conditions = _ragged_conditions if node.is_ragged else _sparse_conditions
    checks = [assertion(*condition) for condition in conditions(node, names.components)]
    with tf.control_dependencies(checks):
        return jax.tree.map(tf.identity, node)


def _ragged_conditions(node: Composite, names: Sequence[str]) -> Iterator[Tensors]:
    values, *levels = node.components
    dtype, sizes = node.spec.row_splits_dtype, node.spec.shape
    row_counts = [tf.size(splits, dtype) - 1 for splits in levels]
    ends = [*row_counts[1:], tf.shape(values, dtype)[0]]
    for level, (name, splits, end) in enumerate(zip(names[1:], levels, ends)):
        inner = names[level + 2] if level + 1 < len(levels) else names[0]
        is_bounded = tf.equal(tf.concat([splits, [-1]], 0)[0], 0)
        is_bounded &= tf.equal(tf.concat([[-1], splits], 0)[-1], end)
        yield [
            is_bounded & tf.reduce_all(splits[1:] >= splits[:-1]),
            f"input '{name}' must start at 0, never fall, and end at ",
            end,
            f", the number of rows in '{inner}'.",
        ]
        if (length := sizes[level + 1]) is not None:
            is_uniform = tf.reduce_all(tf.equal(splits[1:] - splits[:-1], length))
            yield [is_uniform, f"input '{name}' must give each row the length {length}."]
    if sizes[0] is not None:
        yield [tf.equal(row_counts[0], sizes[0]), f"input '{names[1]}' must give {sizes[0]} rows."]


def _sparse_conditions(node: Composite, names: Sequence[str]) -> Iterator[Tensors]:
    indices, values, dense_shape = node.components
    low = [size or 0 for size in node.spec.shape]
    high = [tf.int64.max if size is None else size for size in node.spec.shape]
    yield [
        tf.reduce_all((dense_shape >= low) & (dense_shape <= high)),
        f"input '{names[2]}' is ",
        dense_shape,
        f", but the model expects {node.spec.shape}.",
    ]
    yield [
        tf.equal(tf.shape(indices)[0], tf.size(values)),
        f"input '{names[0]}' must have one row for each value in '{names[1]}'.",
    ]
    yield [
        tf.reduce_all((indices >= 0) & (indices < dense_shape)),
        f"input '{names[0]}' holds an index outside of the shape ",
        dense_shape,
    ]
