"""Copies a traced graph into the current one, op by op.

The copy has its calls inlined and its shapes inferred again from the actual arguments. On request,
variables become values and random ops take their numbers from a seed, which is what makes a
stateful function repeatable. Custom gradients carry over.
"""

import collections
import dataclasses
import graphlib
import zlib
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence

import numpy as np
import tensorflow as tf

from jax2tf._base.errors import ConversionError
from jax2tf._base.graphs.effects import Kind, assigned_inputs, chooses_a_form, is_state_lock, kind
from jax2tf._base.graphs.random_ops import RANDOM_OPS, fold_seed, portable_draw
from jax2tf._base.graphs.variable_ops import VARIABLE_READS, VARIABLE_WRITES
from jax2tf._base.graphs.walk import BRANCHES, CALLS, LOOPS, bodies, origin
from jax2tf._base.types import Tensors
from jax2tf._compat.tensorflow import graphs

from ..types import Concrete

# Stands in for an op that is neither pure, random nor on a variable: (op, inputs, seed) -> outputs.
type Intercept = Callable[[tf.Operation, Tensors, tf.Tensor], Tensors]


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Takes the place of a variable's handle, when the variable has become a value."""

    handle_id: int


type _Operand = tf.Tensor | _Slot


def replay(
    concrete: Concrete,
    args: Sequence[tf.Tensor],
    variables: Sequence[tf.Variable] = (),
    values: Sequence[tf.Tensor] = (),
    seed: tf.Tensor | None = None,
    intercept: Intercept | None = None,
    constants: Mapping[tf.Operation, tf.Tensor] | None = None,
) -> tuple[Tensors, Tensors]:
    """The function's results, and the final values of `variables`, which start at `values`.

    `constants` has the tensors that stand in for some of the graph's constants.
    """
    slots = [_Slot(id(variable.handle)) for variable in variables]
    start = dict(zip(slots, values, strict=True))
    scope = _Scope(collections.ChainMap(), start, seed, intercept, constants or {})
    return scope.call(concrete, args), [scope.values[slot] for slot in slots]


@dataclasses.dataclass
class _Scope:
    copies: collections.ChainMap  # from the tensors of this graph and those around it
    values: MutableMapping[_Slot, tf.Tensor]
    seed: tf.Tensor | None
    intercept: Intercept | None
    constants: Mapping[tf.Operation, tf.Tensor]

    def call(self, concrete: Concrete, args: Sequence[tf.Tensor]) -> Tensors:
        for variable in concrete.variables:
            if _Slot(id(variable.handle)) not in self.values:
                tf.compat.v1.get_default_graph().watch_variable(variable)
        return self.run(concrete.graph, [*args, *map(self._capture, concrete.captured_inputs)])

    def run(self, graph: tf.Graph, args: Sequence[_Operand]) -> Tensors:
        inputs = {tensor.ref(): arg for tensor, arg in zip(graph.inputs, args, strict=True)}
        scope = dataclasses.replace(self, copies=self.copies.new_child(inputs))
        for op in _in_order(graph):
            if op.outputs and op.outputs[0].ref() in inputs:
                continue
            with tf.control_dependencies(scope._pivots(op)):
                results = scope._copy(op, [scope.copies[tensor.ref()] for tensor in op.inputs])
            for tensor, result in zip(op.outputs, results):
                if isinstance(result, tf.Tensor) and not result.shape.is_fully_defined():
                    result.set_shape(tensor.shape)
                scope.copies[tensor.ref()] = result
            if op.type == "LookupTableFindV2" and results:
                _shape_lookup(results[0], *(scope.copies[tensor.ref()] for tensor in op.inputs))
        return [scope.copies[tensor.ref()] for tensor in graph.outputs]

    def _capture(self, tensor: tf.Tensor) -> _Operand:
        if tf.is_symbolic_tensor(tensor):
            if tensor.ref() not in self.copies:
                raise TypeError(
                    f"call_tf: the function uses the tensor '{tensor.name}' of another graph. "
                    "Pass it as an argument. If this is the gradient of a loaded model, save "
                    "that with experimental_custom_gradients=True."
                )
            return self.copies[tensor.ref()]
        if tensor.dtype in (tf.resource, tf.variant):
            return _Slot(id(tensor)) if _Slot(id(tensor)) in self.values else tensor
        return tf.constant(tensor.numpy(), tensor.dtype)

    def _pivots(self, op: tf.Operation) -> Tensors:
        """The control edges that put an op in a branch of a TensorFlow 1 conditional.

        The other edges order stateful ops, which the new graph does by itself.
        """
        sources = [source.outputs[0] for source in op.control_inputs if source.type == "Identity"]
        return [self.copies[t.ref()] for t in sources if origin(t).op.type == "Switch"]

    def _seed_for(self, op: tf.Operation) -> tf.Tensor | None:
        if self.seed is None:
            return None
        return fold_seed(self.seed, zlib.crc32(op.name.encode()) >> 1)

    def _inside(self, op: tf.Operation) -> _Scope:
        return dataclasses.replace(self, seed=self._seed_for(op))

    def _copy(self, op: tf.Operation, inputs: list[_Operand]) -> list[_Operand]:
        if op.type in ("Identity", "NoOp") and not any(map(tf.is_tensor, inputs)):
            return inputs
        if op in self.constants:
            return [self.constants[op]]
        if is_state_lock(op):
            return [None] * len(op.outputs)
        if chooses_a_form(op):
            return [tf.zeros((), op.outputs[0].dtype)]
        if op.type in CALLS:
            return self._inside(op).run(bodies(op)[0][0], inputs)
        if op.type in LOOPS:
            return self._inside(op)._loop(op, inputs)
        if op.type in BRANCHES:
            return self._inside(op)._branch(op, *inputs)
        if graphs.has_custom_gradient(op):
            return self._custom_gradient(op, inputs)
        if any(isinstance(value, _Slot) for value in inputs):
            return self._variable_op(op, inputs)
        if op.type == "VariableV2" and not _is_assigned_by_reference(op):
            return [tf.constant(_present_value(op))]
        if op.type == "Assert" and graphs.constant_value(inputs[0]):
            return []
        if self.seed is not None and op.type in RANDOM_OPS:
            return [RANDOM_OPS[op.type](op, self._seed_for(op), *inputs)]
        if draw := portable_draw(op, inputs):
            return draw
        if self.intercept and kind(op) in (Kind.OPAQUE, Kind.TABLE_READ):
            return self.intercept(op, inputs, self._seed_for(op))
        return graphs.copy_op(op, inputs).outputs

    def _variable_op(self, op: tf.Operation, inputs: list[_Operand]) -> Tensors:
        slot, *rest = inputs
        if op.type in VARIABLE_READS:
            return VARIABLE_READS[op.type](op, self.values[slot], *rest)
        if op.type in VARIABLE_WRITES:  # as in TensorFlow, no gradient flows through an assignment
            operand = tf.stop_gradient(rest[0])
            self.values[slot] = VARIABLE_WRITES[op.type](self.values[slot], operand)
            return []
        # Scatters, optimizer steps and generators run as they are, on scratch variables.
        handles = {s: _scratch_variable(self.values[s]) for s in inputs if isinstance(s, _Slot)}
        copy = graphs.copy_op(op, [handles[v] if isinstance(v, _Slot) else v for v in inputs])
        for slot, handle in handles.items():
            before = self.values[slot]
            self.values[slot] = tf.raw_ops.ReadVariableOp(resource=handle, dtype=before.dtype)
            self.values[slot].set_shape(before.shape)
        return copy.outputs

    def _assigned(self, op: tf.Operation, operands: Sequence[_Operand]) -> list[_Slot]:
        positions = sorted({i for body, _ in bodies(op) for i in assigned_inputs(body)})
        return [operands[i] for i in positions if isinstance(operands[i], _Slot)]

    def _fork(self, updates: Iterable[tuple[_Slot, tf.Tensor]] = ()) -> _Scope:
        return dataclasses.replace(self, values={**self.values, **dict(updates)})

    def _branch(self, op: tf.Operation, selector: tf.Tensor, *operands: _Operand) -> Tensors:
        choices = [graph for graph, _ in bodies(op)]
        known = graphs.constant_value(selector)
        if known is not None:
            index = known.item()
            return self.run(choices[index if 0 <= index < len(choices) else -1], operands)
        assigned, count = self._assigned(op, operands), len(op.outputs)

        def branch(graph: tf.Graph) -> Callable[[], Tensors]:
            def run() -> Tensors:
                scope = self._fork()
                results = scope.run(graph, operands)[:count]
                return [*results, *(scope.values[slot] for slot in assigned)]

            return run

        if selector.dtype == tf.bool:
            outputs = tf.nest.flatten(tf.cond(selector, *map(branch, reversed(choices))))
        else:
            outputs = tf.nest.flatten(tf.switch_case(selector, list(map(branch, choices))))
        self.values.update(zip(assigned, outputs[count:]))
        return outputs[:count]

    def _loop(self, op: tf.Operation, operands: list[_Operand]) -> list[_Operand]:
        (test, _), (body, _) = bodies(op)
        # What an iteration only passes on stays outside, where constants remain constants.
        moving = [i for i, out in enumerate(body.outputs) if origin(out) is not body.inputs[i]]
        assigned = self._assigned(op, operands)

        def merged(carried: Tensors) -> list[_Operand]:
            changes = dict(zip(moving, carried))
            return [changes.get(i, operand) for i, operand in enumerate(operands)]

        def condition(step: tf.Tensor, carried: Tensors, values: Tensors) -> tf.Tensor:
            return enter(-1 - step, values).run(test, merged(carried))[0]

        def iterate(
            step: tf.Tensor, carried: Tensors, values: Tensors
        ) -> tuple[tf.Tensor, Tensors, Tensors]:
            scope = enter(step, values)
            results = scope.run(body, merged(carried))
            return step + 1, [results[i] for i in moving], [scope.values[s] for s in assigned]

        def enter(step: tf.Tensor, values: Tensors) -> _Scope:
            scope = self._fork(zip(assigned, values))
            scope.seed = None if self.seed is None else fold_seed(self.seed, step)
            return scope

        start = (tf.constant(0), [operands[i] for i in moving], [self.values[s] for s in assigned])
        limit = _iteration_limit(body, operands)
        try:
            end = tf.while_loop(condition, iterate, start, maximum_iterations=limit)
        except ValueError:  # a shape changes between iterations: keep to the loop's own invariants
            shapes = [body.inputs[i].shape for i in moving]
            invariants = (start[0].shape, shapes, [value.shape for value in start[2]])
            end = tf.while_loop(condition, iterate, start, invariants, maximum_iterations=limit)
        self.values.update(zip(assigned, end[2]))
        return merged(end[1])

    def _custom_gradient(self, op: tf.Operation, inputs: Tensors) -> Tensors:
        original, scope = graphs.gradient_function(op), self._fork()
        scope.seed = self._seed_for(op)
        scope.intercept = None  # the forward pass did not run the gradient's own ops

        def gradient(_: tf.Operation, *cotangents: tf.Tensor | None) -> list[tf.Tensor | None]:
            if original is None:
                raise TypeError(
                    f"call_tf: the custom gradient of '{op.name}' was not saved with its model. "
                    "Save the model with experimental_custom_gradients=True."
                )
            given = {i: tf.convert_to_tensor(c) for i, c in enumerate(cotangents) if c is not None}

            def backward(*tensors: tf.Tensor) -> list[tf.Tensor | None]:
                found = dict(zip(given, tensors))
                grads = original(op, *map(found.get, range(len(cotangents))))
                return [g if g is None else tf.convert_to_tensor(g) for g in grads]

            # The user's gradient closes over the original tensors, so it is traced beside them.
            specs = [tf.TensorSpec.from_tensor(op.outputs[i]) for i in given]
            with op.graph.as_default():
                traced = tf.function(backward, autograph=False).get_concrete_function(*specs)
            results = iter(scope._fork().call(traced, list(given.values())))
            return [None if g is None else next(results) for g in traced.structured_outputs]

        outputs = tf.identity_n(inputs)
        graphs.set_gradient(outputs[0].op, gradient)
        return outputs


def _in_order(graph: tf.Graph) -> list[tf.Operation]:
    """The ops as they were created, unless taking a gradient has since rewired some of them."""
    ops = graph.get_operations()
    needs = {op: [*(tensor.op for tensor in op.inputs), *op.control_inputs] for op in ops}
    position = {op: index for index, op in enumerate(ops)}
    if all(position[source] < position[op] for op in ops for source in needs[op]):
        return ops
    try:
        return list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError:
        raise ConversionError(
            "call_tf: the function has a TensorFlow 1 while loop, which can't be traced again. "
            "Export it after tf.compat.v1.enable_control_flow_v2()."
        ) from None


def _shape_lookup(result: tf.Tensor, table: tf.Tensor, keys: tf.Tensor, default: tf.Tensor) -> None:
    """TensorFlow infers no shape for a lookup, since a key or a value may be a vector."""
    if result.shape.is_fully_defined() or keys.shape.rank is None:
        return
    if default.shape.rank == 0 and result.shape.rank == keys.shape.rank:
        result.set_shape(keys.shape)
    elif result.shape.rank is None and not tf.is_symbolic_tensor(table):
        with tf.init_scope():
            stored_keys, stored_values = tf.raw_ops.LookupTableExportV2(
                table_handle=table, Tkeys=keys.dtype, Tvalues=result.dtype
            )
        if stored_keys.shape.rank == 1:
            result.set_shape(keys.shape + stored_values.shape[1:])


def _iteration_limit(body: tf.Graph, operands: Sequence[_Operand]) -> int | None:
    """A loop's `maximum_iterations`, without which XLA can't compile its gradient."""
    if len(operands) < 2 or "maximum_iterations" not in body.inputs[1].name:
        return None
    limit = graphs.constant_value(operands[1])
    return int(limit) if limit is not None and limit >= 0 else None


def _is_assigned_by_reference(op: tf.Operation) -> bool:
    users = op.outputs[0].consumers()
    return any(argument.is_ref for user in users for argument in user.op_def.input_arg)


def _present_value(op: tf.Operation) -> np.ndarray:
    """A TensorFlow 1 reference variable has no Python object through which it could change."""
    read = tf.function(lambda: tf.identity(graphs.copy_op(op, []).outputs[0]), autograph=False)
    with tf.init_scope():
        return read.get_concrete_function()().numpy()


def _scratch_variable(value: tf.Tensor) -> tf.Tensor:
    handle = tf.raw_ops.VarHandleOp(
        dtype=value.dtype, shape=value.shape, shared_name=graphs.ANONYMOUS
    )
    tf.raw_ops.AssignVariableOp(resource=handle, value=value)
    return handle
