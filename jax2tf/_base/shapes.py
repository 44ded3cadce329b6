"""Input shapes: from specifications to symbolic sizes, and checking tensors against them."""

import re
import tokenize
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import tensorflow as tf

from .._compat.jax.exports import PolyShape, explicit_constraints, prefix_error
from .._compat.jax.jaxprs import dimension_variables
from .dtypes import assertion, physical_shape, tensor_spec
from .errors import ShapeError
from .sizes import Size, Sizes, axis_size
from .types import PyTree, Shape, Tensors

BATCH = "batch"
_MAX_SPEC_LENGTH = 1000
_HUGE_POWER = re.compile(r"\^\s*\d{3}")
# JAX's parser lets these out for some malformed text.
_PARSER_ERRORS = (
    *(ValueError, TypeError, ArithmeticError, LookupError, AssertionError, RuntimeError),
    *(SyntaxError, tokenize.TokenError),
)


class InputShapeError(tf.errors.InvalidArgumentError, ShapeError):
    """A shape that is wrong before any graph runs. A graph raises the TensorFlow base class."""


def as_tuple(shape: tf.TensorShape | Shape | None) -> Shape | None:
    """None for an unknown rank."""
    if isinstance(shape, tf.TensorShape):
        return None if shape.rank is None else tuple(shape.as_list())
    return None if shape is None else tuple(shape)


def specs_per_leaf(polymorphic_shapes: PyTree, args: tuple[PyTree, ...]) -> list[Any]:
    """Spreads `polymorphic_shapes`, a prefix of the pytree `args`, over the leaves of `args`."""
    if isinstance(polymorphic_shapes, list):
        polymorphic_shapes = tuple(polymorphic_shapes)
    is_spec = lambda node: node is None or isinstance(node, PolyShape)
    prefix: Any
    specs, prefix = jax.tree.flatten(polymorphic_shapes, is_leaf=is_spec)
    try:
        subtrees = prefix.flatten_up_to(args)
    except ValueError:
        raise prefix_error(polymorphic_shapes, args, is_spec, "polymorphic_shapes") from None
    return [spec for spec, tree in zip(specs, subtrees) for _ in jax.tree.leaves(tree)]


def symbolic_shapes(
    names: Sequence[str],
    shapes: Sequence[tf.TensorShape | Shape | None],
    specs: Sequence[Any],
    constraints: Sequence[str] = (),
) -> list[Shape]:
    """JAX's shapes for inputs with these TensorFlow shapes and specifications.

    Where a specification is None, an unknown leading size is one `batch` shared by all inputs,
    and each other unknown size is its own variable.
    """
    shapes = list(map(as_tuple, shapes))
    # The results of `eval_polymorphic_shape` have symbolic sizes already.
    symbolic = next(filter(jax.export.is_symbolic_dim, jax.tree.leaves(shapes)), None)
    scope = _scope(constraints) if symbolic is None else symbolic.scope
    result = []
    taken: set[str] = set()
    for name, shape, spec in zip(names, shapes, specs, strict=True):
        if spec is not None:
            result.append(_parse(name, shape, spec, scope))
        elif shape is None:
            raise ShapeError(
                f"input '{name}' has an unknown rank. Give it a shape in its tf.TensorSpec."
            )
        elif all(size is not None for size in shape):
            result.append(shape)
        else:
            stem = size_stem(name)
            while stem in taken:
                stem = f"input_{stem}"
            taken.add(stem)
            variables = [BATCH, *(f"{stem}_{axis}" for axis in range(1, len(shape)))]
            spec = ", ".join(v if size is None else "_" for v, size in zip(variables, shape))
            result.append(_parse(name, shape, spec, scope))
    return result


def size_stem(name: str) -> str:
    """What the variables for the sizes of the input `name` begin with."""
    stem = re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")
    return stem if stem.isidentifier() else f"input_{stem}"


def as_texts(constraints: str | Sequence[str]) -> tuple[str, ...]:
    """`polymorphic_constraints`, which may be one string."""
    return (constraints,) if isinstance(constraints, str) else tuple(constraints)


def _scope(constraints: Sequence[str]) -> jax.export.SymbolicScope:
    try:
        return jax.export.SymbolicScope([_within_limits(text) for text in constraints])
    except _PARSER_ERRORS as error:
        raise ShapeError(f"cannot use polymorphic_constraints: {error}") from None


def _parse(name: str, like: Shape | None, spec: Any, scope: jax.export.SymbolicScope) -> Shape:
    shape = "<unknown>" if like is None else like
    problem = f"input '{name}' has shape {shape}, but polymorphic_shapes gives it {spec!r:.80}"
    try:
        dims = jax.export.symbolic_shape(_within_limits(spec), like=like, scope=scope)
    except _PARSER_ERRORS as error:
        raise ShapeError(f"{problem}: {error}") from None
    if like is not None and len(dims) != len(like):
        raise ShapeError(f"{problem}: the ranks differ. End it with '...' to cover the rest.")
    return tuple(dims)


def _within_limits(spec: Any) -> Any:
    if not isinstance(spec, str):
        return spec
    if len(spec) > _MAX_SPEC_LENGTH or _HUGE_POWER.search(spec):
        raise ValueError(f"the limits are {_MAX_SPEC_LENGTH} characters and powers below 100")
    return " ".join(spec.split())  # JAX's tokenizer stops at a line break


def whole_size_variables(avals: Sequence[Any]) -> set[str]:
    """The variables that are some input's whole size. These may be 0, as in an empty batch."""
    dims = [dim for aval in avals for dim in aval.shape]
    return {str(dim) for dim in dims if dimension_variables(dim) == {str(dim)}}


class _Condition(NamedTuple):
    holds: bool | tf.Tensor
    culprit: int  # the input to name
    reason: str


def check_shapes(
    names: Sequence[str],
    avals: Sequence[Any],
    tensors: Sequence[tf.Tensor],
    *,
    distrust_static_shapes: bool = False,
    ask_jax: bool = False,
) -> Tensors:
    """Raises for what is wrong already, and returns `tensors` behind checks of the rest.

    TensorFlow's C++ loader feeds any shape to any placeholder, so the inputs of a signature need
    `distrust_static_shapes`. With `ask_jax`, an error adds JAX's account of the sizes that it
    found; all shapes must then be known.
    """

    def expected(index: int, reason: str) -> str:
        shape = ", ".join(map(str, physical_shape(avals[index])))
        return f", but the model expects ({shape}). {reason}".rstrip()

    def enforce(conditions: Iterator[_Condition], tensors: Tensors, stop_xla: bool) -> Tensors:
        asserts = []
        for holds, index, reason in conditions:
            subject = f"input '{names[index]}' has shape "
            if holds is False:
                message = f"{subject}{tensors[index].shape}{expected(index, reason)}"
                if ask_jax:
                    shapes: list[Any] = [as_tuple(tensor.shape) for tensor in tensors]
                    message += f"\n{_jax_objection(avals, shapes)}".rstrip()
                raise InputShapeError(None, None, message)
            if holds is not True:
                shape = tf.raw_ops.Shape(input=tensors[index])
                check = assertion(holds, subject, shape, expected(index, reason))
                asserts.append(_also_in_xla(check, holds) if stop_xla else check)
        if not asserts:
            return tensors
        with tf.control_dependencies(asserts):
            return [tf.identity(tensor) for tensor in tensors]

    fixed = _fixed_sizes(avals, tensors, distrust_static_shapes)
    checked = enforce(fixed, list(tensors), stop_xla=not distrust_static_shapes)
    return enforce(_symbolic_sizes(avals, checked), checked, stop_xla=True)


def size_conditions(avals: Sequence[Any], tensors: Sequence[tf.Tensor]) -> list[bool | tf.Tensor]:
    """What the variable sizes of `tensors` must meet, for a runtime that has no assertions."""
    return [condition.holds for condition in _symbolic_sizes(avals, tensors)]


def _also_in_xla(check: tf.Operation, holds: tf.Tensor) -> tf.Operation:
    """XLA drops assertions. But it knows all shapes, and cannot compile an impossible reshape."""
    with tf.control_dependencies([check]):
        shape = tf.expand_dims(tf.cast(holds, tf.int32), 0)
        return tf.raw_ops.Reshape(tensor=0, shape=shape, name="input_shapes_do_not_fit").op


def _fixed_sizes(
    avals: Sequence[Any], tensors: Sequence[tf.Tensor], distrust: bool
) -> Iterator[_Condition]:
    for index, (aval, tensor) in enumerate(zip(avals, tensors, strict=True)):
        wanted = tensor_spec(aval).shape
        if not tensor.shape.is_compatible_with(wanted):
            yield _Condition(False, index, "")
        elif distrust or not tensor.shape.is_subtype_of(wanted):
            # With -1 appended, the first `rank + 1` sizes tell a wrong rank too.
            end = [-1] * (len(wanted) + 1)
            actual = tf.concat([tf.raw_ops.Shape(input=tensor), end], 0)[: len(end)]
            low = [size or 0 for size in wanted] + [-1]
            high = [tf.int32.max if size is None else size for size in wanted] + [-1]
            yield _Condition(tf.reduce_all((actual >= low) & (actual <= high)), index, "")


def _symbolic_sizes(avals: Sequence[Any], tensors: Sequence[tf.Tensor]) -> Iterator[_Condition]:
    places = [
        (index, axis, dim)
        for index, aval in enumerate(avals)
        for axis, dim in enumerate(aval.shape)
        if jax.export.is_symbolic_dim(dim)
    ]
    if not places:
        return
    try:
        sizes = Sizes.solve(avals, tensors)
    except ShapeError as error:
        raise ShapeError(_jax_objection(avals) or error) from None
    whole = whole_size_variables(avals)

    def first_use(dim: Any) -> tuple[int, int, Any]:
        names = {dim} if isinstance(dim, str) else dimension_variables(dim)
        return next((p for p in places if names & dimension_variables(p[2])), places[0])

    for name, value in sizes.variables.items():
        if name not in whole:
            reason = f"Expected value >= 1 for dimension variable '{name}'."
            yield _Condition(value >= 1, first_use(name)[0], reason)
    for place in places:
        index, axis, dim = place
        is_first = first_use(dim) is place
        if is_first and str(dim) in whole:
            continue  # this is where the variable was read
        actual = axis_size(tensors[index], axis)
        reason = f"Found inconsistency between axis {axis} and other sizes that share '{dim}'."
        if is_first and len(names := dimension_variables(dim)) == 1:
            rest = actual - sizes.size(dim)
            remainder = f"remainder {rest}" if isinstance(rest, int) else "a remainder"
            reason = f"Division had {remainder} when computing the value of '{min(names)}'."
        yield _Condition(_equal(actual, sizes.size(dim)), index, reason)
    for text, difference, is_equality in explicit_constraints(places[0][2].scope):
        for name in dimension_variables(difference) - sizes.variables.keys():
            # The left side of an equality is in no shape: JAX has put the right side for it.
            (meaning,) = jax.export.symbolic_shape(name, scope=difference.scope)
            sizes.variables[name] = sizes.size(meaning)
        value = sizes.size(difference)
        reason = f"Input shapes do not match the symbolic shape constraint {text}."
        yield _Condition(
            _equal(value, 0) if is_equality else value >= 0, first_use(difference)[0], reason
        )


def _equal(one: Size, other: Size) -> bool | tf.Tensor:
    """In a TensorFlow 1 graph, `==` on tensors compares their identities."""
    return tf.equal(one, other) if tf.is_tensor(one) or tf.is_tensor(other) else one == other


def _jax_objection(avals: Sequence[Any], shapes: Sequence[Shape] | None = None) -> str:
    """Why `jax.export` rejects these symbolic shapes, or a call of them with `shapes`."""
    spec = lambda shape: jax.ShapeDtypeStruct(shape, "float32")
    try:
        exported = jax.export.export(jax.jit(lambda *args: ()))(
            *map(spec, map(physical_shape, avals))
        )
        if shapes is not None:
            jax.eval_shape(exported.call, *map(spec, shapes))
    except ValueError as error:
        return str(error)
    return ""
