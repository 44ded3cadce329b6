"""A signature's second form: one XLA module, and the ops that choose between it and plain ops.

does XLA run here?
  no:  plain ops
  yes: is the shape one of the compiled ones?
         yes: the module
         no:  is this a batch to pad?
                yes: the module, on one or more chunks of a compiled size
                no:  plain ops
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import physical_shape, tensor_spec
from jax2tf._base.graphs.effects import FORM_CHOICE
from jax2tf._base.sizes import Sizes
from jax2tf._base.types import Tensors
from jax2tf._compat.tensorflow.grappler import keep_loops_whole, not_inlined
from jax2tf._xla import Module, Target
from jax2tf.primitives.emit.tensors import compiled_flag
from jax2tf.primitives.program import XlaProgram

from ...store.folder import XLA_FORM_MARK
from .probe import XlaProbe
from .state import Concrete
from .xla_shapes import Padding, Shape, XlaShapes

type Run = Callable[[Tensors, Tensors], Tensors]  # from weights and arguments to results


class XlaForm:
    """Lowers the program, whose last arguments have the types `avals`. The others are weights."""

    def __init__(
        self, program: XlaProgram, avals: Sequence, shapes: XlaShapes, target: Target
    ) -> None:
        self.shapes, self._avals = shapes, avals
        jaxpr = program.jaxpr
        self._all_avals = jaxpr.in_avals
        self._checks = program.checks
        self._results = list(map(tensor_spec, program.checks.split(jaxpr.out_avals)[0]))
        specs = list(map(tensor_spec, jaxpr.in_avals))
        module = Module(jaxpr, Target(target.min_tf_version, ["cpu"]))
        # All callers share this function, so the graph holds the module once.
        self._module = _marked(lambda *args: module.call(args), specs, compiled=False)
        self._compiled = _marked(self._module, specs, compiled=True)

    def choose(
        self,
        probe: XlaProbe,
        weights: Tensors,
        args: Tensors,
        checked: Callable[[Tensors], Tensors],
        plain: Run,
    ) -> Tensors:
        """The program's results. `checked` guards arguments whose shapes may be wrong."""

        specs = list(map(tf.TensorSpec.from_tensor, args))
        # Grappler would drop the checks if it were told the shapes before them.
        unchecked = [tf.TensorSpec(None, x.dtype) for x in args]
        signature = [list(map(tf.TensorSpec.from_tensor, weights)), unchecked]

        def one_call(run: Run) -> Run:
            """A branch that is not taken still costs a little for each of its ops."""

            def other_shapes(weights: Tensors, args: Tensors) -> Tensors:
                pairs = zip(checked(args), specs)
                return run(weights, [tf.ensure_shape(x, spec.shape) for x, spec in pairs])

            return not_inlined(other_shapes, signature)

        routes = [one_call(plain), self._run]
        if padding := self.shapes.padding:
            routes.append(one_call(functools.partial(self._padded, padding, routes[0])))
        with_xla = tf.where(self._is_compiled(args), 1, 2 if padding else 0)
        # On a GPU, and under `jit_compile`, which then compiles no other route, the index is 0.
        index = tf.where(probe.value(), with_xla, 0)
        index = tf.where(tf.equal(compiled_flag(), 0), index, 0, name=FORM_CHOICE)
        return self._branch(index, [functools.partial(run, weights, args) for run in routes])

    def rehearsal(self) -> Concrete:
        """A function of a scalar that fails unless XLA is on and can read the module.

        Nothing uses the module's results, so XLA drops it before the slow part of compiling.
        """
        sizes = Sizes(self.shapes.compiled[0])

        def rehearse(x: tf.Tensor) -> tf.Tensor:
            types = [
                (tensor_spec(a).dtype, *sizes.shape(physical_shape(a))) for a in self._all_avals
            ]
            made = {t: tf.broadcast_to(tf.cast(x, t[0]), t[1:]) for t in dict.fromkeys(types)}
            self._module(*(made[t] for t in types))
            return x + 1

        return _marked(rehearse, [tf.TensorSpec(())], compiled=True)

    def _run(self, weights: Tensors, args: Tensors) -> Tensors:
        return self._checks.asserted(self._compiled(*weights, *args))

    def _is_compiled(self, args: Tensors) -> tf.Tensor:
        """-1 ends each shape, since TensorFlow's C++ loader lets any rank through."""
        table = np.array(list(map(self._flat_shapes, self.shapes.compiled)), np.int32)
        width, end = table.shape[1], tf.constant([-1])
        parts = [part for x in args for part in (tf.raw_ops.Shape(input=x), end)]
        actual = tf.slice(tf.concat([*parts, tf.fill([width], -1)], 0), [0], [width])
        return tf.reduce_any(tf.reduce_all(tf.equal(table, actual), axis=1))

    def _flat_shapes(self, shape: Shape) -> list[int]:
        sizes = Sizes(shape)
        return [n for aval in self._avals for n in (*sizes.shape(physical_shape(aval)), -1)]

    def _padded(self, padding: Padding, plain: Run, weights: Tensors, args: Tensors) -> Tensors:
        batched = [
            index
            for index, aval in enumerate(self._avals)
            if aval.shape and str(aval.shape[0]) == padding.batch
        ]
        rows = tf.shape(args[batched[0]])[0]
        position = tf.reduce_sum(tf.cast(rows >= padding.starts[1:], tf.int32))
        size = tf.gather(padding.chunks, position)

        def run(start: tf.Tensor | int) -> Tensors:
            # Copies of a real row, since zeros may be outside the function's domain.
            indices = tf.minimum(tf.range(start, start + size), rows - 1)
            filled = [tf.gather(x, indices) if i in batched else x for i, x in enumerate(args)]
            return self._run(weights, filled)

        def in_chunks() -> Tensors:
            types = [spec.dtype for spec in self._results]
            stacks = tf.map_fn(run, tf.range(0, rows, size), fn_output_signature=types)
            keep_loops_whole()
            return [_merged(stack)[:rows] for stack in stacks]

        route = tf.where(size > 0, 1 + tf.cast(rows > size, tf.int32), 0)
        return self._branch(
            route, [lambda: plain(weights, args), lambda: [y[:rows] for y in run(0)], in_chunks]
        )

    def _branch(self, index: tf.Tensor, branches: Sequence[Callable[[], Tensors]]) -> Tensors:
        results = tf.nest.flatten(tf.switch_case(index, list(branches)))
        for result, spec in zip(results, self._results, strict=True):
            result.set_shape(spec.shape)
        return results


def warming(
    serve: Concrete,
    inputs: Mapping[str, tf.TensorSpec],
    batched: Sequence[str],
    padding: Padding,
    probe: XlaProbe,
) -> Concrete:
    """`serve`, after it has run on copies of the first row at each of the added sizes.

    Warm-up requests of those sizes would fail on a server with a smaller `max_batch_size`.
    """

    def warm_up(*args: tf.Tensor) -> dict[str, tf.Tensor]:
        def run(size: tf.Tensor) -> tf.Tensor:
            first = tf.zeros([size], tf.int32)
            copies = [tf.gather(x, first) if n in batched else x for n, x in zip(inputs, args)]
            return tf.add_n([tf.raw_ops.Size(input=y) for y in serve(*copies).values()])

        sizes = tf.constant(padding.added, tf.int32)[
            : tf.where(probe.value(), len(padding.added), 0)
        ]
        done = tf.map_fn(run, sizes)
        keep_loops_whole()
        with tf.control_dependencies([done]):
            return {name: tf.identity(y) for name, y in serve(*args).items()}

    return tf.function(warm_up, autograph=False).get_concrete_function(*inputs.values())


def _merged(stack: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(stack)
    return tf.reshape(stack, tf.concat([[shape[0] * shape[1]], shape[2:]], 0))


def _marked(fn: Callable, specs: Sequence[tf.TensorSpec], *, compiled: bool) -> Concrete:
    """A function whose name tells `inspect` that the model can do without it."""

    def call(*args: tf.Tensor) -> Tensors:
        return fn(*args)

    call.__name__ = XLA_FORM_MARK
    function = tf.function(call, autograph=False, jit_compile=compiled or None)
    return function.get_concrete_function(*specs)
