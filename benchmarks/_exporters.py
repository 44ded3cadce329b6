"""One model written as a SavedModel by either bridge, with the same signature."""

from pathlib import Path
from typing import Any

import jax
import tensorflow as tf
from jax.experimental import jax2tf as upstream

import jax2tf
from benchmarks._loaded import input_name
from benchmarks._model import Model


def _specs(model: Model) -> list[tf.TensorSpec]:
    return [tf.TensorSpec.from_spec(spec, input_name(i)) for i, spec in enumerate(model.inputs)]


def _shapes(model: Model) -> list[str]:
    return [model.shapes] * len(model.inputs)


def with_jax2tf(model: Model, path: Path, **options: Any) -> Path:
    jax2tf.save(
        path,
        model.fn,
        _specs(model),
        params=model.params,
        polymorphic_shapes=_shapes(model),
        polymorphic_constraints=model.constraints,
        **options,
    )
    return path


def with_upstream(model: Model, path: Path, *, variables: bool = True) -> Path:
    """Variables are quick to export and load; constants let XLA fold the weights."""
    weights, structure = jax.tree.flatten(model.params)
    module = tf.Module()
    module.weights = [tf.Variable(w, trainable=False) for w in weights] if variables else []

    def apply(stored: list[jax.Array], *inputs: jax.Array) -> Any:
        return model.fn(jax.tree.unflatten(structure, stored if variables else weights), *inputs)

    converted = upstream.convert(
        apply,
        polymorphic_shapes=[None, *_shapes(model)],
        polymorphic_constraints=model.constraints,
        with_gradient=False,
    )
    serve = tf.function(
        lambda *inputs: converted(list(module.weights), *inputs), autograph=False, jit_compile=True
    )
    tf.saved_model.save(module, str(path), serve.get_concrete_function(*_specs(model)))
    return path
