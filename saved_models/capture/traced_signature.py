"""A signature, traced: the client's inputs, `preprocess`, the JAX program and `postprocess`."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import tensorflow as tf

from jax2tf._base.dtypes import narrow, tensor_spec, to_jax
from jax2tf._base.errors import ConversionError, ShapeError
from jax2tf._base.graphs.effects import Kind
from jax2tf._base.jaxprs import refuse_callbacks
from jax2tf._base.shapes import as_texts, check_shapes, specs_per_leaf, symbolic_shapes
from jax2tf._base.types import NamedArrays, PyTree, Shape, Tensors
from jax2tf._compat.jax.tracing import forget_traces
from jax2tf._convert import is_64_bit, positional_names
from jax2tf._convert.open_sizes import BranchCheck, Observed, Recorder, SizeSearch
from jax2tf.primitives.standalone import standalone

from ..store.folder import brief
from . import signature as naming
from .clients import composites, methods
from .clients.examples import as_requests
from .clients.made_up import USUAL_SIZES, MadeUp
from .exported import ExportedCall
from .implied_sizes import OpenSizes, trace_open
from .pure_model import PureModel
from .signature import Signature
from .stage import Stage, restoring
from .traced_model import TracedModel, trace_model, with_all_weights


class TracedSignature:
    """Knows a signature's names, types and JAX program. It writes nothing.

    Attributes:
      inputs: what a client sends, in the order of the flattened `arguments`.
      examples: the user's examples as requests, if there are any.
      avals: the types of the JAX function's flattened arguments, after `preprocess`.
      traced: the JAX function on `avals`, with its weights and state as arguments.
      standalone: that program as it is saved, with its run-time checks and without its prints.
      outputs: the names of what a client gets, in the order of the flattened `results`.
    """

    def __init__(self, name: str, signature: Signature) -> None:
        self.name, self.signature = name, signature
        fn, inputs = signature.fn, signature.inputs
        self.exported: ExportedCall | None = None
        if isinstance(fn, jax.export.Exported):
            self.exported = ExportedCall(fn, signature.params is not None)
            fn = self.exported.function
            inputs = self.exported.specs if inputs is None else inputs
        self.is_64_bit = is_64_bit(self.exported.exported if self.exported else None)
        self.arguments = naming.argument_specs(methods.inputs_for(signature.method, inputs))
        self.preprocess: Stage | None = None
        self.postprocess: Stage | None = None
        with self.dtypes():
            forget_traces()
            self.model = PureModel(fn, signature.params)
            self._operands = self._describe_inputs()
            self.made_up = MadeUp(self.arguments, self.inputs, self.preprocess)
            self.examples: list[NamedArrays] | None = None
            if signature.examples is not None:
                self.examples = as_requests(signature.examples, self.arguments, self.inputs)
            observed = self._trace_either_way()
            self._as_called = observed.traced
            search = SizeSearch(self.avals, [s.shape for s in jax.tree.leaves(self._operands)])
            BranchCheck(observed, self._trace_on, self.avals, search).run()
            self.traced = with_all_weights(self._as_called, self.model)
            self.standalone = standalone(self.traced.jaxpr)
        refuse_callbacks(self.standalone.jaxpr, "a saved model")
        self._describe_outputs()
        self.warnings = self.model.warnings(self._as_called.jaxpr, self.traced.written)

    def dtypes(self) -> contextlib.AbstractContextManager[Any]:
        """The context for any JAX work on this function."""
        return jax.enable_x64(self.is_64_bit)

    def _describe_inputs(self) -> tuple[PyTree[tf.TensorSpec], ...]:
        """Returns the specs of the JAX function's arguments."""
        preprocess = self.signature.preprocess
        specs, own_names = jax.tree.leaves(self.arguments), None
        if preprocess:
            self.argument_names = positional_names(preprocess)
        elif composites.holds_composite(self.arguments):
            raise ConversionError(
                "inputs holds a ragged or sparse spec, which JAX has no arrays for. Make it dense "
                "in preprocess, as with to_tensor or tf.sparse.to_dense."
            )
        else:
            self.argument_names = self.model.convention.argument_names(len(self.arguments))
            own_names = self.model.convention.input_names(self.arguments)
        derived = naming.unique_names(
            own_names or naming.path_names(self.argument_names, self.arguments)
        )
        names = naming.input_names(derived, self.arguments)
        self.inputs = {n: tf.TensorSpec(s.shape, s.dtype, n) for n, s in zip(names, specs)}
        if preprocess is None:
            self._names = names
            return self.arguments
        self.preprocess = Stage("preprocess", preprocess, self.arguments, names)
        operands = naming.as_arguments(self.preprocess.result)
        names = naming.path_names(self.model.convention.argument_names(len(operands)), operands)
        self._names = [f"{name}, after preprocess" for name in names]
        for name, spec in zip(names, jax.tree.leaves(operands)):
            if spec.shape.rank is None and self.signature.polymorphic_shapes is None:
                raise ShapeError(
                    f"preprocess gives '{name}' an unknown rank. End it with tf.ensure_shape, or "
                    "pass expand_animations=False to tf.io.decode_image."
                )
        return operands

    def _trace_either_way(self) -> Observed[TracedModel]:
        """A module that fails on the whole input may be written for one example of it."""
        try:
            return self._trace()
        except Exception as error:
            if not self.model.may_take_one_example:
                raise
            self.model = self.model.the_other_way()
            try:
                return self._trace()
            except ShapeError:
                raise
            except Exception as mapped:
                error.add_note(f"Mapped over the batch, the module fails too: {brief(mapped)}")
                raise error from None

    def _trace(self) -> Observed[TracedModel]:
        """Finds `avals`, and gives the function on them with its branches on their sizes."""
        specs = jax.tree.leaves(self._operands)
        given = self.signature.polymorphic_shapes
        constraints = self.signature.polymorphic_constraints
        if self.exported and given is None:
            self.avals = self.exported.avals
            if len(specs) != len(self.avals):
                raise ShapeError(
                    f"the exported function takes {len(self.avals)} arrays, but gets {len(specs)}."
                )
            self._dtypes = [aval.dtype for aval in self.avals]
            return Observed(self._trace_on([aval.shape for aval in self.avals]), [], Recorder())
        texts = specs_per_leaf(given, self._operands)
        if given is None and not self.preprocess:
            texts, declared = naming.declared_sizes(self.signature.inputs)
            constraints = constraints or declared
        self._dtypes = list(map(_jax_dtype, self._names, specs))
        sizes = OpenSizes(self._names, [s.shape for s in specs], texts, as_texts(constraints))
        shapes, observed = trace_open(
            self._trace_on, sizes, lambda: self._sample_shapes, lambda: self._uneven_shapes
        )
        self.avals = list(map(jax.ShapeDtypeStruct, shapes, self._dtypes))
        return observed

    @functools.cached_property
    def _sample_shapes(self) -> list[list[Shape]]:
        """The shapes of the JAX function's arguments in each example.

        Without examples, made-up requests show which results of `preprocess` differ in length.
        """
        if not self.preprocess:
            return [[x.shape for x in request.values()] for request in self.examples or ()]
        requests = self.examples or map(self.made_up.usual, range(len(USUAL_SIZES)))
        return self.preprocess.result_shapes(requests)

    @functools.cached_property
    def _uneven_shapes(self) -> list[list[Shape]]:
        return self.preprocess.result_shapes(self.made_up.uneven()) if self.preprocess else []

    def _trace_on(self, shapes: Sequence[Shape], model: PureModel | None = None) -> TracedModel:
        avals = map(jax.ShapeDtypeStruct, shapes, self._dtypes)
        args = jax.tree.unflatten(jax.tree.structure(self._operands), avals)
        return trace_model(model or self.model, args)

    def _describe_outputs(self) -> None:
        avals = self.traced.split(self.traced.jaxpr.out_avals)[0]
        self.results = self.traced.out_tree.unflatten(map(tensor_spec, avals))
        if self.signature.postprocess is not None:
            self.postprocess = Stage("postprocess", self.signature.postprocess, (self.results,))
            self.results = self.postprocess.result
        names, specs = naming.output_names(self.results), jax.tree.leaves(self.results)
        if not names:
            raise ConversionError("postprocess returns no tensors, so the model has no outputs.")
        self.outputs = methods.outputs_for(self.signature.method, names, specs)

    @property
    def stages(self) -> list[Stage]:
        return [stage for stage in (self.preprocess, self.postprocess) if stage]

    @property
    def is_random(self) -> bool:
        """Whether TensorFlow draws random numbers, so that no two calls can be compared."""
        state = self.traced.tf_state
        in_stages = any(Kind.RANDOM in stage.summary.kinds for stage in self.stages)
        return in_stages or bool(state and state.random)

    @property
    def is_stateful(self) -> bool:
        return bool(self.traced.written or self._written_variables)

    @property
    def _written_variables(self) -> list[tf.Variable]:
        """The user's own TensorFlow variables that a stage or `call_tf` assigns to."""
        writers = [self.traced.tf_state, *(stage.summary for stage in self.stages)]
        return [variable for writer in writers if writer for variable in writer.written]

    def restoring_variables(self) -> contextlib.AbstractContextManager[None]:
        """Undoes what the block does to the user's TensorFlow variables."""
        return restoring(self._written_variables)

    @functools.cached_property
    def input_avals(self) -> list[jax.ShapeDtypeStruct]:
        """The shapes that a client may send. Before `preprocess`, each input's stands alone."""
        if not self.preprocess:
            return self.avals
        shapes = [spec.shape if spec.shape.rank else () for spec in self.inputs.values()]
        texts = [
            ", ".join(f"size_{axis}" if size is None else "_" for axis, size in enumerate(shape))
            for shape in shapes
        ]
        shapes = symbolic_shapes(list(self.inputs), shapes, texts)
        return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]

    def operands(self, inputs: Sequence[tf.Tensor]) -> Tensors:
        """The JAX function's flat arguments for a client's inputs, behind checks of shapes."""
        if self.preprocess:
            inputs = self.preprocess(
                list(map(self._checked, self.inputs, self.input_avals, inputs))
            )
        inputs = check_shapes(
            self._names, self.avals, inputs, distrust_static_shapes=not self.preprocess
        )
        operands = [narrow(x, a.dtype, name) for x, a, name in zip(inputs, self.avals, self._names)]
        for operand, aval in zip(operands, self.avals):
            operand.set_shape(tensor_spec(aval).shape)
        return operands

    def _checked(self, name: str, aval: jax.ShapeDtypeStruct, tensor: tf.Tensor) -> tf.Tensor:
        if self.inputs[name].shape.rank is None:
            return tensor
        return check_shapes([name], [aval], [tensor], distrust_static_shapes=True)[0]

    def answer(self, results: Sequence[tf.Tensor]) -> dict[str, tf.Tensor]:
        """What the client gets for the JAX function's flat outputs."""
        answer = dict(zip(self.outputs, self.postprocess(results) if self.postprocess else results))
        methods.check_outputs(self.signature.method, answer)
        return answer

    def as_called(self, shapes: Sequence[Shape], *, the_other_way: bool = False) -> TracedModel:
        """The user's function as `jax.jit` traces it for arguments of these shapes.

        Unlike `traced`, it has been through none of our edits. `the_other_way` maps a module over
        the batch if the saved model does not, and the reverse.
        """
        with self.dtypes():
            if the_other_way:
                return self._trace_on(shapes, self.model.the_other_way())
            if list(shapes) == [aval.shape for aval in self.avals]:
                return self._as_called
            return self._trace_on(shapes)


def _jax_dtype(name: str, spec: tf.TensorSpec) -> np.dtype:
    try:
        return to_jax(spec.dtype)
    except TypeError:
        raise ConversionError(
            f"input '{name}' is a tf.{spec.dtype.name}, which JAX has no arrays for. Turn it into "
            "numbers in preprocess."
        ) from None
