"""`from_tf`: a TensorFlow model as a pure JAX function of its variables."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import is_differentiable
from jax2tf._base.errors import ModelError, ShapeError
from jax2tf._base.graphs.effects import Kind, Summary
from jax2tf._base.types import PyTree
from jax2tf._base.variables import SEED, draw_seed, from_operand, operand_type, to_operand

from .api import call_with_state
from .primitive import inferred_effect
from .tracing.callee import Callee, as_array, flatten_arguments
from .tracing.function import TfFunction, trace
from .tracing.results import flatten_results
from .tracing.transfer import eager_scope, to_array, to_tensor
from .types import Effect

type Arrays = dict[str, jax.Array]
SEED_NAME = "random_seed"


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    """The TensorFlow side, which every copy of a model shares."""

    tf_object: object
    callee: Callee
    variables: dict[str, tf.Variable]
    arguments: Mapping[str, PyTree[str]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False, repr=False)
class TfModel:
    """What `load` and `from_tf` return. It is a pytree, with `params` and `state` as its leaves.

    Attributes:
      params: the trainable variables, by name.
      state: the other variables, such as batch statistics, and a seed if the model draws numbers.
    """

    params: Arrays
    state: Arrays
    _source: _Source = dataclasses.field(metadata={"static": True})

    @property
    def tf_object(self) -> Any:
        """The loaded or given TensorFlow object, whose variables `write_back` assigns to."""
        return self._source.tf_object

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        return self.apply(self.params, self.state, *args, **kwargs)[0]

    def __repr__(self) -> str:
        return f"TfModel(params={list(self.params)}, state={list(self.state)})"

    def apply(
        self,
        params: Mapping[str, jax.Array],
        state: Mapping[str, jax.Array],
        /,
        *args: PyTree,
        **kwargs: PyTree,
    ) -> tuple[PyTree, Arrays]:
        """The outputs and the new state. TensorFlow's variables are neither read nor changed.

        Raises:
          ModelError: if a variable is unknown or missing, or one in `params` is assigned to.
          ShapeError: if a variable or an input has another shape than the model expects.
        """
        arrays, layout = flatten_arguments(args, kwargs)
        function, tree = self._source.callee.traced(layout, arrays)
        names: dict[int | str, str] = {id(v): name for name, v in self._source.variables.items()}
        names["seed"] = SEED_NAME
        _check_covered(function, names, self.state)
        values = self._checked({**state, **params})

        def read(key: int | str) -> jax.Array:
            if names[key] not in values:
                raise ModelError(f"'{names[key]}' is in neither params nor state.")
            return values[names[key]]

        results, changes = call_with_state(function, arrays, read, _effect)
        if assigned := [names[key] for key in changes if names[key] not in state]:
            raise ModelError(
                f"the model assigns to {assigned}, so they have to be in state, not in params."
            )
        return tree.unflatten(results), {**state, **{names[k]: v for k, v in changes.items()}}

    def replace(self, params: Arrays | None = None, state: Arrays | None = None) -> TfModel:
        """The same model with other values."""
        params = self.params if params is None else params
        return TfModel(dict(params), dict(self.state if state is None else state), self._source)

    def write_back(self, params: Arrays | None = None, state: Arrays | None = None) -> None:
        """Makes these values, or else the model's own, those of the model and of `tf_object`."""
        updated = self.replace({**self.params, **(params or {})}, {**self.state, **(state or {})})
        values = self._checked({**self.params, **self.state, **(state or {}), **(params or {})})
        for name, variable in self._source.variables.items():
            variable.assign(from_operand(to_tensor(values[name]), variable.dtype))
        self.params, self.state = updated.params, updated.state

    def _checked(self, values: Mapping[str, jax.Array]) -> Arrays:
        checked = {}
        for name, value in values.items():
            if name not in self._source.variables and name != SEED_NAME:
                raise ModelError(f"the model has no variable '{name}'.")
            variable = self._source.variables.get(name)
            wanted = SEED if variable is None else operand_type(variable)
            if jnp.shape(value) != wanted.shape:
                raise ShapeError(
                    f"'{name}' has shape {jnp.shape(value)}, but the model expects {wanted.shape}."
                )
            fits = isinstance(value, jax.Array) and value.dtype == wanted.dtype
            checked[name] = value if fits else jnp.asarray(as_array(value), wanted.dtype)
        return checked


def from_tf(obj: Callable[..., PyTree], *specs: PyTree, **keywords: object) -> TfModel:
    """Makes a pure JAX model of a Keras layer, a `tf.Module` or a TensorFlow function.

    Args:
      obj: the callable. Its variables are read now, and `write_back` assigns to them.
      *specs: a pytree of `tf.TensorSpec`s or example arrays for each argument, on which `obj` is
        traced to find its variables. A layer that is already built needs none.
      **keywords: passed on each call that does not give them itself, such as `training=True`.

    Returns:
      A model with `params`, `state` and `apply`, which is itself a pytree.

    Raises:
      TypeError: if `obj` is not callable, or a spec is neither a `tf.TensorSpec` nor an array.
      ModelError: if the variables are not TensorFlow's, as with Keras on another back end.

    Example:
      >>> model = jax2tf.from_tf(keras.layers.Dense(2), tf.TensorSpec([None, 3]))
      >>> loss = lambda params: model.apply(params, model.state, jnp.ones((4, 3)))[0].sum()
      >>> grads = jax.grad(loss)(model.params)
    """
    if not callable(obj):
        raise TypeError(f"from_tf needs a callable, but got {type(obj).__name__}.")
    specs = jax.tree.map(_as_spec, specs or tuple(getattr(obj, "input_signature", None) or ()))
    fn = with_fitted_inputs(functools.partial(obj, **keywords), specs, check_shapes=False)
    summaries = []
    if specs:
        leaves, tree = jax.tree.flatten(specs)
        flat_fn = lambda *tensors: flatten_results(fn(*jax.tree.unflatten(tree, tensors)))[0]
        summaries.append(Summary.of(trace(flat_fn, leaves)))
    owner = getattr(obj, "__self__", obj)
    return make_model(obj, fn, summaries, getattr(owner, "variables", ()), fixed=False)


def make_model(
    tf_object: object,
    fn: Callable[..., PyTree],
    summaries: Sequence[Summary],
    own_variables: Iterable[object] = (),
    *,
    fixed: bool,
    arguments: Mapping[str, PyTree[str]] = {},
) -> TfModel:
    """A model of `fn`, with the variables that the object owns and those that its traces use.

    A `fixed` function, such as a loaded one, always traces to the same graph.
    """
    used = [variable for summary in summaries for variable in summary.variables]
    written = {id(variable) for summary in summaries for variable in summary.written}
    variables: dict[str, tf.Variable] = {}
    params: Arrays = {}
    state: Arrays = {}
    seen = set()
    with eager_scope(), jax.ensure_compile_time_eval():
        for base, variable, trainable in map(_describe, [*own_variables, *used]):
            if id(variable) in seen or variable.dtype == tf.string:
                continue
            seen.add(id(variable))
            name = _unused_name(base, variables)
            variables[name] = variable
            learns = trainable and is_differentiable(variable.dtype) and id(variable) not in written
            group = params if learns else state
            group[name] = to_array(to_operand(variable.read_value()))
        if any(Kind.RANDOM in summary.kinds for summary in summaries):
            state[SEED_NAME] = to_array(draw_seed())
    callee = Callee(fn, resources=_tables(tf_object), fixed=fixed)
    return TfModel(params, state, _Source(tf_object, callee, variables, arguments))


def declared_arguments(model: TfModel) -> Mapping[str, PyTree[str]]:
    """The arguments of a loaded model by name, each as a pytree of its inputs' names."""
    return model._source.arguments


def with_fitted_inputs(
    fn: Callable[..., PyTree], specs: PyTree[tf.TypeSpec], *, check_shapes: bool
) -> Callable[..., PyTree]:
    """Calls `fn` with its positional arguments in the types of `specs`, if they line up."""
    wanted = [spec for spec in jax.tree.leaves(specs) if isinstance(spec, tf.TypeSpec)]

    def model(*args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten(args)
        if len(leaves) == len(wanted):
            names = [getattr(spec, "name", None) or str(i) for i, spec in enumerate(wanted)]
            fitted = [fit_input(*entry, check_shapes) for entry in zip(names, leaves, wanted)]
            args = jax.tree.unflatten(tree, fitted)
        return fn(*args, **kwargs)

    return model


def fit_input(
    name: str, tensor: tf.Tensor, spec: tf.TypeSpec, check_shape: bool = True
) -> tf.Tensor:
    """JAX has no 64-bit values by default, so inputs are widened to what the model takes."""
    if not isinstance(spec, tf.TensorSpec) or spec.dtype == tf.string:
        raise ModelError(
            f"the input '{name}' is {spec}, which JAX has no arrays for. Make it inside a "
            "function that calls the model, and wrap that with jax2tf.from_tf."
        )
    if check_shape and not spec.shape.is_compatible_with(tensor.shape):
        raise ShapeError(
            f"input '{name}' has shape {tensor.shape}, but the model expects {spec.shape}."
        )
    if tensor.dtype == spec.dtype:
        return tensor
    widens = np.can_cast(tensor.dtype.as_numpy_dtype, spec.dtype.as_numpy_dtype)
    if not (widens or (spec.dtype.is_floating and not tensor.dtype.is_complex)):
        raise TypeError(
            f"input '{name}' is {tensor.dtype.name}, but the model expects {spec.dtype.name}."
        )
    return tf.cast(tensor, spec.dtype)


def _describe(variable: Any) -> tuple[str, tf.Variable, bool]:
    """A variable's name, the `tf.Variable` that holds it, and whether it is trainable."""
    if isinstance(variable, tf.Variable):
        return variable.name.removesuffix(":0"), variable, variable.trainable
    if isinstance(getattr(variable, "value", None), tf.Variable):  # Keras wraps its own
        return variable.path, variable.value, variable.trainable
    raise ModelError(
        "this model's variables are not TensorFlow's. For Keras, set "
        "KERAS_BACKEND=tensorflow, or use its stateless_call on the JAX back end."
    )


def _as_spec(leaf: Any) -> tf.TensorSpec:
    if isinstance(leaf, tf.TensorSpec):
        return leaf
    if not hasattr(leaf, "shape"):
        raise TypeError(f"from_tf takes tf.TensorSpecs or arrays, but got {type(leaf).__name__}.")
    return tf.TensorSpec(leaf.shape, leaf.dtype)


def _unused_name(base: str, taken: Mapping[str, object]) -> str:
    candidates = itertools.chain([base], (f"{base}_{n}" for n in itertools.count(1)))
    return next(name for name in candidates if name not in taken and name != SEED_NAME)


def _tables(tf_object: object) -> Sequence[object]:
    if not isinstance(tf_object, tf.__internal__.tracking.Trackable):
        return ()
    descendants = tf.train.TrackableView(tf_object).descendants()
    return [d for d in descendants if isinstance(d, tf.saved_model.experimental.TrackableResource)]


def _check_covered(function: TfFunction, names: Mapping[int | str, str], state: Arrays) -> None:
    missing = [f"the variable '{v.name}'" for v in function.variables if id(v) not in names]
    if function.is_random and SEED_NAME not in state:
        missing.append("random numbers")
    if missing:
        raise ModelError(
            f"this call uses {missing[0]}, which from_tf did not see. Give from_tf the specs of "
            "the arguments, and keywords such as training=True."
        )


def _effect(function: TfFunction) -> Effect:
    """A model's own tables don't change, so only printing and the like count."""
    return inferred_effect(function) if Kind.OPAQUE in function.summary.kinds else None
