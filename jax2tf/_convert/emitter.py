"""A flat jaxpr as TensorFlow ops on one back end, without derivatives."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
import tensorflow as tf
from jax.extend import core

from jax2tf.primitives.ir import profiles
from jax2tf.primitives.program import Program
from jax2tf.primitives.standalone import Standalone, standalone
from jax2tf.primitives.xla_program import faster_on_cpu

from .._base.dtypes import is_key, is_narrower_than_a_byte, tensor_spec
from .._base.embedded import embedded_functions, needs_graph
from .._base.errors import ConversionError
from .._base.jaxprs import first_callback, mentions_mesh, refuse_callbacks
from .._base.sizes import Sizes
from .._base.types import Tensors
from .._compat.tensorflow import tf_runtime
from .._xla import Module, Shardings, Target, call_region

type Run = Callable[[Tensors], Tensors]


class ComputationOptions(NamedTuple):
    backend: str = "xla"
    target: Target = Target()
    with_gradient: bool = True
    # Run eager calls with JAX's compiler, which unlike TensorFlow's frees what it compiled.
    eager_in_jax: bool = False
    saves_second_order: bool = True
    prints: bool = True  # False for a graph that is traced in order to be saved later


class TraceSettings(NamedTuple):
    """Lowering and differentiating come later, perhaps outside the caller's contexts."""

    x64: bool
    mesh: jax.sharding.AbstractMesh

    @classmethod
    def of(cls, jaxpr: core.Jaxpr) -> Self:
        # Explicitly sharded values need a mesh around them, which JAX finds in the arguments.
        meshes = [jax.sharding.get_abstract_mesh(), *(a.sharding.mesh for a in jaxpr.out_avals)]
        mesh = next((mesh for mesh in meshes if mesh.explicit_axes), meshes[0])
        return cls(jax.enable_x64.value, mesh)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with jax.enable_x64(self.x64), contextlib.ExitStack() as stack:
            if jax.sharding.get_abstract_mesh().empty:
                stack.enter_context(jax.sharding.use_abstract_mesh(self.mesh))
            yield


@dataclasses.dataclass(eq=False)
class Emitter:
    """Lowers the jaxpr once, for any number of graphs and eager calls."""

    jaxpr: core.Jaxpr
    options: ComputationOptions
    settings: TraceSettings
    name: str
    shardings: Shardings | None
    tunes: bool  # whether to look for a faster XLA program for the CPU
    prints: bool

    def emit(self, args: Sequence[tf.Tensor]) -> Tensors:
        """Adds the ops to the current graph."""
        backend, target = self.options.backend, self.options.target
        if tf_runtime.is_saving():
            self.refuse_python("a SavedModel")
        if tf_runtime.is_compiling():
            self._refuse_what_cannot_be_compiled()
        if self.options.prints:  # or else `save` reports them
            for text in self._standalone.warnings:
                warnings.warn(text, stacklevel=1)
        if self._is_one_module:
            return self._standalone.checks.asserted(self._module.call(args))
        with self.settings.applied():
            fallback = None if backend == "tf" else functools.partial(call_region, target=target)
            sizes = Sizes.solve(self.jaxpr.in_avals, args)
            return self._program.emit(args, sizes, fallback=fallback)

    @functools.cached_property
    def execute(self) -> Run:
        """Runs the computation on eager tensors, unseen by gradient tapes."""
        with tf_runtime.paused_recording():
            if self.options.eager_in_jax and self._suits_jax():
                run = self._jax_executor()
            elif self._is_one_module:
                run = self._module.executor()
            else:
                return tf_runtime.eager_executor(concrete(self.emit, self.jaxpr))
        checks = self._standalone.checks
        return (lambda args: checks.asserted(run(args))) if checks else run

    @property
    def leaves_out_prints(self) -> bool:
        return bool(self._standalone.omitted_prints)

    def refuse_python(self, destination: str) -> None:
        if not self.prints:
            refuse_callbacks(self._standalone.jaxpr, destination)
            return
        with self.settings.applied():
            quiet = standalone(self.jaxpr)
        refuse_callbacks(quiet.jaxpr, destination)
        raise ConversionError(
            f"the print at {quiet.omitted_prints[0]} is part of a graph that was traced before "
            "the save, and so cannot be left out. Save the tf.function itself, with an "
            "input_signature, in place of its concrete function."
        )

    def _refuse_what_cannot_be_compiled(self) -> None:
        self.refuse_python("a function with jit_compile=True")
        self._standalone.checks.refuse(
            "functions with jit_compile=True", 'Leave that out, as backend="xla" compiles anyway'
        )
        for aval in (*self.jaxpr.in_avals, *self.jaxpr.out_avals):
            if is_narrower_than_a_byte(aval.dtype):
                raise ConversionError(
                    f"a function with jit_compile=True garbles {aval.dtype} arguments and results. "
                    "Pass them as int8, and cast inside the JAX function."
                )

    @functools.cached_property
    def _standalone(self) -> Standalone:
        with self.settings.applied():
            return standalone(self.jaxpr, prints=self.prints)

    @functools.cached_property
    def _for_jax(self) -> core.Jaxpr:
        """JAX lowers the author's own program where it can, with its rules for each platform."""
        return self.jaxpr if self._standalone.is_equivalent else self._standalone.jaxpr

    @functools.cached_property
    def _is_one_module(self) -> bool:
        """If not, even the XLA back end emits plain ops, around the calls that XLA cannot make."""
        jaxpr = self._standalone.jaxpr
        return self.options.backend == "xla" and not (first_callback(jaxpr) or needs_graph(jaxpr))

    @functools.cached_property
    def _module(self) -> Module:
        target, jaxpr, shardings = self.options.target, self._for_jax, self.shardings
        if shardings is not None:
            added = len(jaxpr.out_avals) - len(shardings.results)
            shardings = shardings._replace(results=(*shardings.results, *[None] * added))
        with self.settings.applied():
            platforms = target.platforms or [jax.export.default_export_platform()]
            if self.tunes and "cpu" in platforms and not any(map(any, shardings or ())):
                jaxpr = faster_on_cpu(self._standalone.jaxpr, default=jaxpr) or jaxpr
            return Module(jaxpr, target, name=self.name, shardings=shardings)

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self.jaxpr, profiles.PORTABLE, prints=self.prints)

    def _suits_jax(self) -> bool:
        """Whether JAX takes and returns the same arrays as TensorFlow, and needs nothing else."""
        jaxpr = self._standalone.jaxpr
        avals = [*jaxpr.in_avals, *jaxpr.out_avals]
        has_stand_ins = any(is_key(a.dtype) or a.dtype == jax.dtypes.float0 for a in avals)
        is_sharded = not self.settings.mesh.empty or mentions_mesh(jaxpr)
        return not (has_stand_ins or is_sharded or any(embedded_functions(jaxpr)))

    def _jax_executor(self) -> Callable[[Sequence[tf.Tensor]], Tensors]:
        # A closure over `self` would keep an evicted program until the next full collection.
        jitted, x64 = jax.jit(core.jaxpr_as_fun(self._for_jax)), self.settings.x64

        def execute(args: Sequence[tf.Tensor]) -> Tensors:
            with jax.enable_x64(x64):
                return [tf.constant(np.asarray(x)) for x in jitted(*(a.numpy() for a in args))]

        return execute


def concrete(fn: Run, jaxpr: core.Jaxpr) -> tf.types.experimental.ConcreteFunction:
    """`fn`, traced for the arguments of `jaxpr`."""
    function = tf.function(lambda *args: fn(list(args)), autograph=False)
    return function.get_concrete_function(*map(tensor_spec, jaxpr.in_avals))
