"""The names and types that TF Serving's Classify and Regress calls demand of a signature."""

from collections.abc import Mapping, Sequence
from typing import Literal

import tensorflow as tf

from jax2tf._base.errors import ModelError
from jax2tf._base.types import PyTree

from ...store.folder import METHOD_NAMES

type Method = Literal["predict", "classify", "regress"]

_RECORDS = tf.TensorSpec([None], tf.string, "inputs")
_OUTPUTS = {
    "classify": {"classes": tf.string, "scores": tf.float32},
    "regress": {"outputs": tf.float32},
}
_WANTED = {
    "classify": (
        "float32 'scores', string 'classes', or a dict of both, each of shape (batch, classes)"
    ),
    "regress": "one float32 output of shape (batch,) or (batch, 1)",
}


def inputs_for(method: Method, inputs: PyTree) -> PyTree:
    """`inputs` as a signature of this method takes them."""
    if method not in tuple(METHOD_NAMES):
        raise ValueError(f"method must be one of {tuple(METHOD_NAMES)}, but got {method!r}.")
    if method == "predict":
        return inputs
    match inputs:
        case None:
            return _RECORDS
        case [tf.TensorSpec() as spec] | (tf.TensorSpec() as spec) if _is_records(spec):
            return _RECORDS
    raise ModelError(
        f'method="{method}" takes one vector of serialized tf.train.Examples. Pass '
        "inputs=[tf.TensorSpec([None], tf.string)], and parse them in preprocess."
    )


def outputs_for(method: Method, names: list[str], specs: Sequence[tf.TensorSpec]) -> list[str]:
    """The outputs' names. A lone output gets the one that the method has for its type."""
    if method == "predict":
        return names
    if len(specs) == 1 and names[0] not in _OUTPUTS[method]:
        names = [
            name for name, dtype in _OUTPUTS[method].items() if dtype == specs[0].dtype
        ] or names
    outputs = dict(zip(names, specs))
    if any(spec.shape.rank and spec.shape[0] is not None for spec in specs):
        raise _refusal(method, outputs)
    check_outputs(method, outputs)
    return names


def check_outputs(method: Method, outputs: Mapping[str, tf.Tensor | tf.TensorSpec]) -> None:
    """Raises for what a server would refuse, as far as the shapes are known."""
    if method == "predict":
        return
    first, *others = (output.shape for output in outputs.values())
    allowed = [[None, None]] if method == "classify" else [[None], [None, 1]]
    if not (
        all(_OUTPUTS[method].get(name) == output.dtype for name, output in outputs.items())
        and any(first.is_compatible_with(shape) for shape in allowed)
        and all(map(first.is_compatible_with, others))
    ):
        raise _refusal(method, outputs)


def _refusal(method: Method, outputs: Mapping[str, tf.Tensor | tf.TensorSpec]) -> ModelError:
    found = ", ".join(f"{x.dtype.name} '{name}' {x.shape}" for name, x in outputs.items())
    return ModelError(
        f'method="{method}" needs {_WANTED[method]}, but the signature gives {found}. Choose, '
        "cast or reshape the outputs in postprocess."
    )


def _is_records(spec: tf.TensorSpec) -> bool:
    return spec.dtype == tf.string and _RECORDS.shape.is_subtype_of(spec.shape)
