"""The requests in an .npz file of `--examples`."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from ..._convert import positional_names
from ...saved_models.capture import signature as naming
from ...saved_models.capture.clients import composites, methods
from ...saved_models.capture.exported import ExportedCall
from ...saved_models.capture.pure_model import PureModel
from ..errors import UsageError
from .files import read_npz


def with_examples(path: Path, source: Any, options: Mapping[str, Any]) -> tuple[Any, Any]:
    """The source and the `examples` to save it with. In a dict, each signature gets its own."""
    if path.suffix.lower() != ".npz":
        raise UsageError(
            f"--examples reads .npz, but not {path}. Write one with np.savez, or give a reference."
        )
    arrays = read_npz(path)
    shared = {name: options.get(name) for name in ("inputs", "params", "preprocess", "examples")}
    signatures = naming.named_signatures(source, **shared)
    inputs = {name: _inputs(signature) for name, signature in signatures.items()}
    if len(signatures) == 1:
        ((arguments, names),) = inputs.values()
        return source, _requests(path, arguments, _in_order(path, arrays, names))
    named = arrays if isinstance(arrays, dict) else {}
    covered = {name: entry for name, entry in inputs.items() if named.keys() >= set(entry[1])}
    if not covered:
        known = {name: names for name, (_, names) in inputs.items()}
        raise UsageError(f"{path} must hold whole requests by name. The inputs are {known}.")
    for name, (arguments, names) in covered.items():
        requests = _requests(path, arguments, [named[key] for key in names])
        signatures[name] = dataclasses.replace(signatures[name], examples=requests)
    return signatures, None


def _inputs(signature: naming.Signature) -> tuple[tuple[Any, ...], list[str]]:
    """The specs of the arguments, and the names that a client knows their leaves by."""
    fn, inputs = signature.fn, signature.inputs
    if isinstance(fn, jax.export.Exported):
        call = ExportedCall(fn, signature.params is not None)
        fn, inputs = call.function, call.specs if inputs is None else inputs
    arguments = naming.argument_specs(methods.inputs_for(signature.method, inputs))
    if composites.holds_composite(arguments):
        raise UsageError("an .npz file holds no ragged or sparse examples. Give a reference.")
    if signature.preprocess:
        derived = naming.path_names(positional_names(signature.preprocess), arguments)
    else:
        convention = PureModel(fn, signature.params).convention
        stems = convention.argument_names(len(arguments))
        derived = convention.input_names(arguments) or naming.path_names(stems, arguments)
    return arguments, naming.input_names(naming.unique_names(derived), arguments)


def _in_order(
    path: Path, arrays: dict[str, np.ndarray] | list[np.ndarray], names: Sequence[str]
) -> list[np.ndarray]:
    if isinstance(arrays, list):
        if len(arrays) == len(names):
            return arrays
    elif arrays.keys() >= set(names):  # the rest may be labels
        return [arrays[name] for name in names]
    elif len(arrays) == len(names) == 1:
        return list(arrays.values())
    held = list(arrays) if isinstance(arrays, dict) else f"{len(arrays)} unnamed arrays"
    raise UsageError(
        f"{path} holds {held}, but the inputs are {list(names)}. Save an array under each of "
        "those names, or name the inputs as in --input='image=float32[batch,4]'."
    )


def _requests(path: Path, arguments: tuple[Any, ...], arrays: list[np.ndarray]) -> list[Any]:
    """One request if the arrays fit the inputs. Or else, several along their first axis."""
    specs, tree = jax.tree.flatten(arguments)
    stacks = [stack for stack in map(_stacked, specs, arrays) if stack is not None]
    if len(stacks) == len(arrays) and not all(map(_fits, specs, arrays)):
        counts = list(map(len, stacks))
        if len(set(counts)) > 1:
            raise UsageError(f"the arrays in {path} hold unequal numbers of requests: {counts}.")
        return [jax.tree.unflatten(tree, request) for request in zip(*stacks)]
    return [jax.tree.unflatten(tree, arrays)]  # `save` explains a shape that does not fit


def _fits(spec: Any, array: np.ndarray) -> bool:
    return tf.TensorShape(spec.shape).is_compatible_with(array.shape)


def _stacked(spec: Any, array: np.ndarray) -> np.ndarray | None:
    """The array with a first axis of requests, if it has that or holds whole fixed batches."""
    if not (array.ndim and len(array)):
        return None
    if _fits(spec, array[0, ...]):
        return array
    rows = spec.shape[0] if spec.shape.rank else None
    if rows and len(array) % rows == 0 and _fits(spec, array[:rows]):
        return array.reshape(-1, rows, *array.shape[1:])
    return None
