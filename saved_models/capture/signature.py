"""One entry point of a model as its author describes it, and the names that clients will see."""

import dataclasses
import itertools
import keyword
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import tensorflow as tf

from jax2tf._base.dtypes import physical_shape, tensor_spec
from jax2tf._base.errors import ModelError
from jax2tf._base.types import PyTree
from jax2tf._compat.jax.exports import explicit_constraints

from ..store.folder import DEFAULT_SIGNATURE
from .clients import composites
from .clients.examples import MAX_EXAMPLES
from .clients.methods import Method
from .object_graph import key_name

# What TensorFlow accepts as the name of a node.
_VALID_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_./-]*")


@dataclasses.dataclass(frozen=True)
class Signature:
    """One of several functions in a SavedModel, which share their weights and their state.

    Each argument means what it does in `jax2tf.save`, and one that is left out comes from there.
    Nothing is checked until `save` gets the signature.

    Args:
      fn: a function, a module of Flax, Equinox or Keras, or a `jax.export.Exported`.
      inputs: a pytree of `tf.TensorSpec`s for each argument, as a client sends them.
      params: if given, `fn` is called as `fn(params, *args)`.
      polymorphic_shapes: as in `convert`, for the JAX arguments after `params`.
      polymorphic_constraints: facts about those sizes, such as "length <= 512".
      preprocess: a TensorFlow function from the inputs to the argument, or the tuple of them.
      postprocess: a TensorFlow function from the result of `fn` to the outputs.
      examples: argument tuples to verify this signature on.
      independent_rows: True if no row of a batch influences another, though `save` cannot prove
        it. False keeps requests out of each other's batches.
      method: "classify" or "regress" makes a signature for that call of TF Serving, which sends
        serialized `tf.train.Example`s. It answers Predict too.

    Example:
      signatures = {
          "encode": jax2tf.Signature(encode, [tf.TensorSpec([None, 784])]),
          "decode": jax2tf.Signature(decode, [tf.TensorSpec([None, 32])]),
      }
      jax2tf.save("autoencoder", signatures, params=params)
    """

    fn: Any
    inputs: PyTree[tf.TensorSpec] = None
    params: PyTree = None
    _: dataclasses.KW_ONLY
    polymorphic_shapes: PyTree[str | None] = None
    polymorphic_constraints: Sequence[str] = ()
    preprocess: Callable[..., PyTree[tf.Tensor]] | None = None
    postprocess: Callable[[PyTree[tf.Tensor]], PyTree[tf.Tensor]] | None = None
    examples: Iterable[PyTree] | None = None
    independent_rows: bool | None = None
    method: Method = "predict"


type EntryPoint = Callable[..., PyTree] | jax.export.Exported | Signature


def named_signatures(
    fn: EntryPoint | Mapping[str, EntryPoint], **shared: Any
) -> dict[str, Signature]:
    """What a signature leaves open comes from `shared`, the arguments of a `save` function."""
    if callable(fn) or not isinstance(fn, Mapping):
        fn = {DEFAULT_SIGNATURE: fn}
    if not fn:
        raise ValueError("the dict of signatures is empty.")
    if isinstance(shared["examples"], Iterator):  # each signature reads them
        shared["examples"] = list(itertools.islice(shared["examples"], MAX_EXAMPLES + 1))
    signatures = {}
    for name, entry in fn.items():
        check_name("a signature", name)
        own = entry if isinstance(entry, Signature) else Signature(entry)
        left_open = {key: value for key, value in shared.items() if _is_open(getattr(own, key))}
        signatures[name] = dataclasses.replace(own, **left_open)
    return signatures


def _is_open(value: object) -> bool:
    return value is None or (isinstance(value, tuple) and not value)


def argument_specs(inputs: PyTree) -> tuple[PyTree, ...]:
    """`inputs` as a tuple of pytrees of `tf.TensorSpec`, one for each argument.

    A ragged or sparse input becomes a `Composite` of them.
    """
    if inputs is None:
        raise TypeError("inputs is missing. Give a tf.TensorSpec for each argument of fn.")
    return jax.tree.map(_as_spec, as_arguments(inputs))


def as_arguments(tree: PyTree) -> tuple[PyTree, ...]:
    """A list or a tuple holds one argument in each entry. Anything else is the only argument."""
    return tuple(tree) if type(tree) in (list, tuple) else (tree,)


def _as_spec(leaf: Any) -> tf.TensorSpec | composites.Composite:
    if isinstance(leaf, tf.TensorSpec):
        return leaf
    if isinstance(leaf, tf.RaggedTensor | tf.SparseTensor):
        leaf = composites.taken_apart(leaf).spec
    if isinstance(leaf, tf.RaggedTensorSpec | tf.SparseTensorSpec):
        return composites.described(leaf)
    if isinstance(leaf, tf.TypeSpec) or not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        raise TypeError(
            f"inputs must hold tf.TensorSpecs, such as tf.TensorSpec([None, 4], tf.float32), but "
            f"it holds a {type(leaf).__name__}."
        )
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return tensor_spec(leaf)
    return tf.TensorSpec(leaf.shape, leaf.dtype)


def declared_sizes(inputs: PyTree) -> tuple[list[str | None], list[str]]:
    """The specification of each leaf whose shape is symbolic already, and the constraints."""
    texts: list[str | None] = []
    constraints: dict[str, None] = {}
    for leaf in jax.tree.leaves(inputs):
        shape = physical_shape(leaf) if isinstance(leaf, jax.ShapeDtypeStruct) else ()
        scopes = [size.scope for size in shape if jax.export.is_symbolic_dim(size)]
        texts.append(", ".join(map(str, shape)) if scopes else None)
        constraints |= {text: None for s in scopes for text, _, _ in explicit_constraints(s)}
    return texts, list(constraints)


def path_names(arguments: Sequence[str], args: tuple[PyTree, ...]) -> list[str]:
    """A name for each leaf of `args`: its argument's, then its path in that pytree."""
    stems = [*arguments, *(f"input_{index}" for index in range(len(arguments), len(args)))]
    return unique_names(
        [
            "_".join([stem, *map(key_name, path)])
            for stem, arg in zip(stems, args)
            for path, _ in jax.tree.leaves_with_path(arg)
        ]
    )


def input_names(derived: list[str], specs: tuple[PyTree, ...]) -> list[str]:
    """Each spec's own name, or else the one in `derived`."""
    given = [spec.name for spec in jax.tree.leaves(specs)]
    names = [name or other for name, other in zip(given, derived)]
    if names != derived and sorted(names) == sorted(derived):
        raise ModelError(
            f"inputs lists {names}, but they are passed by position, to {derived}. Put them in "
            "that order."
        )
    # TensorFlow makes each name a Python parameter, and a node with a lower-case name.
    seen: dict[str, str] = {}
    for name in names:
        check_name("an input", name)
        if keyword.iskeyword(name) or name == "self":
            raise ModelError(
                f"TensorFlow cannot name an input '{name}', which is a Python keyword or `self`. "
                "Give its tf.TensorSpec another name."
            )
        if (simplified := re.sub(r"\W", "_", name.lower())) in seen:
            raise ModelError(
                f"the inputs '{seen[simplified]}' and '{name}' have one name to TensorFlow. Give "
                "each tf.TensorSpec a name of its own."
            )
        seen[simplified] = name
    return names


def output_names(outputs: PyTree) -> list[str]:
    """Keys and field names; where those are only positions, `output_0`, `output_1` and so on."""
    names = []
    for path, _ in jax.tree.leaves_with_path(outputs):
        parts = [key_name(key) for key in path]
        if not path or isinstance(path[0], composites.ComponentKey):
            parts.insert(0, "0")
        names.append("_".join(["output", *parts] if parts[0].isdecimal() else parts))
    return _numbered(names)


def check_name(kind: str, name: object) -> None:
    if not (isinstance(name, str) and _VALID_NAME.fullmatch(name)):
        raise ModelError(
            f"TensorFlow does not accept {name!r} as the name of {kind}. Use ASCII letters, "
            "digits and _ . / -, and start with a letter or a digit."
        )


def unique_names(names: Sequence[str]) -> list[str]:
    """The names in characters that TensorFlow accepts, numbered where they would be equal."""
    cleaned = [re.sub(r"[^A-Za-z0-9_./-]+", "_", name).lstrip("_./-") for name in names]
    return _numbered([name or "unnamed" for name in cleaned])


def _numbered(names: Sequence[str]) -> list[str]:
    reserved, taken = set(names), dict[str, None]()
    for name in names:
        if name in taken:
            numbered = (f"{name}_{number}" for number in itertools.count(1))
            name = next(other for other in numbered if other not in reserved)
            reserved.add(name)
        taken[name] = None
    return list(taken)


def layout(tree: PyTree, positions: Iterator[int] | None = None) -> PyTree[int]:
    """The pytree in containers that a SavedModel can store, with each whole tensor's position."""
    positions = positions or itertools.count()
    entries, _ = jax.tree.flatten_with_path(tree, is_leaf=lambda node: node is not tree)
    if tree is None:
        return None
    if jax.tree_util.all_leaves([tree], composites.is_composite):
        return next(positions)
    children = [layout(child, positions) for _, child in entries]
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return type(tree)(*children)
    if type(tree) in (list, tuple):
        return type(tree)(children)
    return {key_name(path[0]): child for (path, _), child in zip(entries, children)}
