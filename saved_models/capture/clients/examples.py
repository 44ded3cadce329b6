"""The user's `examples` as requests: an array for each of the signature's inputs."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.errors import ShapeError
from jax2tf._base.types import NamedArrays, PyTree

from ...store.folder import brief
from ...store.tensors import to_array
from ..parameters import is_array
from .composites import Composite, is_composite, taken_apart

# Each one may cost a compilation in JAX.
MAX_EXAMPLES = 1000


def as_requests(
    examples: Iterable[PyTree], arguments: tuple[PyTree, ...], inputs: Mapping[str, tf.TensorSpec]
) -> list[NamedArrays]:
    if is_array(examples) or isinstance(examples, tf.RaggedTensor | tf.SparseTensor):
        raise TypeError("examples is an array, but must list whole requests. Pass [(x,)].")
    requests = []
    for index, example in enumerate(examples):
        if index == MAX_EXAMPLES:
            raise ValueError(f"examples has more than {MAX_EXAMPLES} entries. A few are enough.")
        requests.append(_as_request(example, arguments, inputs, f"examples[{index}]"))
    if not requests:
        raise ValueError("examples is empty. Leave it out, or give a tuple of arguments in a list.")
    return requests


def _as_request(
    example: PyTree, arguments: tuple[PyTree, ...], inputs: Mapping[str, tf.TensorSpec], label: str
) -> NamedArrays:
    tree: Any
    specs, tree = jax.tree.flatten(arguments, is_composite)
    if len(arguments) == 1 and not _lists_the_argument(arguments[0], example):
        example = (example,)
    try:
        values = tree.flatten_up_to(tuple(example) if type(example) is list else example)
    except ValueError:
        raise ValueError(
            f"{label} does not have the structure of inputs. Each example is a tuple with one "
            f"value for each argument, here for {list(inputs)}."
        ) from None
    leaves = []
    for spec, value in zip(specs, values):
        leaves += _components(value, spec, label) if is_composite(spec) else [value]
    request = {}
    for (name, spec), leaf in zip(inputs.items(), leaves, strict=True):
        request[name] = array = _as_array(leaf, spec.dtype, f"'{name}' in {label}")
        if not spec.shape.is_compatible_with(array.shape):
            raise ShapeError(
                f"'{name}' in {label} has shape {array.shape}, but inputs gives it {spec.shape}."
            )
    return request


def _lists_the_argument(argument: PyTree, example: PyTree) -> bool:
    """Whether the example of a lone argument is `(x,)` or `[x]`, rather than `x` itself."""
    spec = argument.spec if is_composite(argument) else argument
    if type(example) is list and len(example) == 1 and isinstance(spec, tf.TypeSpec):
        return len(getattr(example[0], "shape", ())) == spec.shape.rank
    return type(example) is tuple


def _components(value: Any, wanted: Composite, label: str) -> list[tf.Tensor]:
    """Nested lists may stand for a ragged tensor, and a dense array for either kind."""
    spec = wanted.spec
    try:
        if isinstance(value, tf.RaggedTensor | tf.SparseTensor):
            tensor = value
        elif wanted.is_ragged:
            rows = np.asarray(value).tolist() if hasattr(value, "shape") else value
            tensor = tf.ragged.constant(rows, spec.dtype, spec.ragged_rank)
        else:
            tensor = tf.sparse.from_dense(_as_array(value, spec.dtype, "it"))
    except (TypeError, ValueError) as error:
        raise ValueError(f"a value in {label} does not fit {spec}: {brief(error)}") from None
    given = taken_apart(tensor)
    if not (
        is_composite(given)
        and (given.is_ragged, len(given.components)) == (wanted.is_ragged, len(wanted.components))
        and spec.shape.is_compatible_with(tensor.shape)
    ):
        raise ShapeError(
            f"{label} holds a {tf.type_spec_from_value(tensor)}, but inputs has {spec}."
        )
    return list(given.components)


def _as_array(value: Any, dtype: tf.DType, label: str) -> np.ndarray:
    try:
        if dtype == tf.string:
            return to_array(tf.convert_to_tensor(value, dtype))
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        array = np.asarray(value)
        converted = array.astype(dtype.as_numpy_dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{label} is no {dtype.name} array: {brief(error)}") from None
    if not (dtype.is_floating or dtype.is_complex) and np.any(converted != array):
        raise ValueError(f"{label} has values that are no {dtype.name}.")
    return converted
