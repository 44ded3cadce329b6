"""Keras 3 on JAX. Within a stateless scope, its variables hold other values."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras

from jax2tf._base.errors import ConversionError
from jax2tf._base.types import PyTree
from jax2tf._compat.keras import nested_layers
from jax2tf._convert import positional_names

from ..library import Call, Convention, Found, Keys, Store
from ..parameters import Parameter

_IS_ON_JAX = keras.backend.backend() == "jax"
_UNNAMED = ("keras_tensor", "input_layer")

STATEFUL = (keras.Layer, keras.Variable, keras.random.SeedGenerator) if _IS_ON_JAX else ()


def stores(found: Sequence[Found]) -> list[Store]:
    return [_Variables(found)] if found else []


def convention(fn: Any, params: PyTree) -> Convention | None:
    if not isinstance(fn, keras.Layer):
        return None
    if not _IS_ON_JAX:
        raise ConversionError(
            "this Keras model does not run on JAX. Set KERAS_BACKEND=jax before importing Keras, "
            "or export it with model.export."
        )
    return _Predict(fn, params)


class _Predict(Convention):
    fn: keras.Layer

    def argument_names(self, count: int) -> list[str]:
        names = [tensor.name for tensor in getattr(self.fn, "inputs", ())]
        if len(names) == count and not any(name.startswith(_UNNAMED) for name in names):
            return names
        return self.without_params(positional_names(self.fn.call))

    def invoke(self, call: Call, args: Sequence[PyTree], keys: Keys) -> PyTree:
        if self.params is not None:
            return super().invoke(call, args, keys)
        if len(getattr(self.fn, "inputs", ())) == len(args) > 1:
            args = [keras.tree.pack_sequence_as(self.fn.input, list(args))]
        # As `predict` does. Left to their defaults, augmentation layers would run.
        return call.fn(*args, training=False)


class _Variables(Store):
    def __init__(self, found: Sequence[Found]) -> None:
        self._variables: dict[int, keras.Variable] = {}
        parameters = []
        for _, item, origin in found:
            if origin == "given" and not getattr(item, "built", True):
                raise ConversionError(
                    f"the Keras model '{item.name}' has no weights yet. Build it, or call it once."
                )
            for v in _variables_of(item):
                if id(v) not in self._variables:
                    self._variables[id(v)] = v
                    own_origin = "seed" if v.name == "seed_generator_state" else origin
                    parameters.append(Parameter(v.path, v.value, id(v), v.trainable, own_origin))
        self.parameters = parameters

    @contextlib.contextmanager
    def lend(self, call: Call) -> Iterator[None]:
        pairs = list(zip(self.parameters, self._variables.values()))
        with keras.StatelessScope([(v, call.values[p]) for p, v in pairs]) as scope:
            yield
        call.values.update((p, scope.get_current_value(v)) for p, v in pairs)


def _variables_of(item: Any) -> list[keras.Variable]:
    if isinstance(item, keras.random.SeedGenerator):
        return [item.state]
    if isinstance(item, keras.Variable):
        return [item]
    # A layer's variables leave out what a stateful RNN carries from one call to the next.
    carried = [x.states for x in nested_layers(item) if isinstance(x, keras.layers.RNN)]
    states = [v for v in keras.tree.flatten(carried) if isinstance(v, keras.Variable)]
    return [*item.variables, *states]
