"""What state an op or a whole function reads and changes."""

import dataclasses
import enum
from collections.abc import Hashable

import tensorflow as tf

from ..._compat.tensorflow.graphs import ANONYMOUS
from .random_ops import RANDOM_OPS
from .variable_ops import VARIABLE_READS
from .walk import BRANCHES, CALLS, LOOPS, bodies, origin, walk

# How `save` names the mutex that makes requests to a stateful model take turns.
STATE_MUTEX_PREFIX = "jax2tf_state_"
# How it names the ops that choose between a model's forms. Zero takes the plain ops.
FORM_CHOICE = "jax2tf_form_choice"

_TABLE_READS = ("LookupTableFind", "LookupTableSize", "LookupTableExport")
# TensorFlow calls these stateful, but any state of theirs ends with the call.
_SELF_CONTAINED = (
    "XlaCallModule", "TensorArray", "Stack", "VarHandleOp", "HashTable", "Const", "Empty",
    "DeviceIndex",
)  # fmt: skip
PYTHON_CALLS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
CHECKS = ("Assert", "CheckNumerics", "CheckNumericsV2")


class Kind(enum.Enum):
    """How an op depends on, or changes, the world outside its graph."""

    PURE = enum.auto()
    RANDOM = enum.auto()
    VARIABLE = enum.auto()
    TABLE_READ = enum.auto()
    OPAQUE = enum.auto()  # printing, Python code, iterators, table updates


def is_state_lock(op: tf.Operation) -> bool:
    """Such a lock has nothing to guard once the model's state is passed as values."""
    while op.type in ("MutexLock", "ConsumeMutexLock"):
        op = op.inputs[0].op
    name = op.get_attr("shared_name").decode() if op.type == "MutexV2" else ""
    return name.startswith(STATE_MUTEX_PREFIX)


def chooses_a_form(op: tf.Operation) -> bool:
    """Both forms give the same values, so the choice is no state."""
    name = op.name.rpartition("/")[2]
    return op.type in ("ReadVariableOp", "SelectV2") and name.startswith(FORM_CHOICE)


def kind(op: tf.Operation) -> Kind:
    if op.type in RANDOM_OPS:
        return Kind.RANDOM
    if op.type in (*CALLS, *LOOPS, *BRANCHES, "Identity") or op.type.startswith(_SELF_CONTAINED):
        return Kind.PURE
    if not op.op_def.is_stateful or is_state_lock(op) or chooses_a_form(op):
        return Kind.PURE
    if op.type.startswith(_TABLE_READS):
        return Kind.TABLE_READ
    handles = [origin(tensor).op for tensor in op.inputs if tensor.dtype == tf.resource]
    if handles and all(map(_is_scratch_variable, handles)):
        return Kind.PURE
    if handles and any(word in op.type for word in ("Var", "Resource", "Rng", "CopyOnRead")):
        if any(tensor.dtype == tf.string for tensor in (*op.inputs, *op.outputs)):
            # Text can't become a JAX value, so such a variable stays behind, as a table does.
            return Kind.TABLE_READ if op.type in VARIABLE_READS else Kind.OPAQUE
        return Kind.VARIABLE
    return Kind.OPAQUE


def _is_scratch_variable(op: tf.Operation) -> bool:
    return op.type == "VarHandleOp" and op.get_attr("shared_name").decode() == ANONYMOUS


def assigned_inputs(graph: tf.Graph) -> set[int]:
    """The positions of the graph's inputs that are variables which it assigns to."""
    assigned: set[Hashable] = set()
    for op in graph.get_operations():
        handles = [operands[i] for body, operands in bodies(op) for i in assigned_inputs(body)]
        if op.type not in VARIABLE_READS and kind(op) is Kind.VARIABLE:
            handles = [tensor for tensor in op.inputs if tensor.dtype == tf.resource]
        assigned.update(origin(handle).ref() for handle in handles)
    return {i for i, tensor in enumerate(graph.inputs) if tensor.ref() in assigned}


@dataclasses.dataclass(frozen=True)
class Summary:
    """What a concrete function holds, at any depth."""

    op_types: frozenset[str]
    kinds: frozenset[Kind]
    variables: list[tf.Variable]
    written: list[tf.Variable]
    has_strings: bool
    changes_resources: bool

    @classmethod
    def of(cls, concrete: tf.types.experimental.ConcreteFunction) -> Summary:
        ops = [(op, kind(op)) for op in walk(concrete.graph)]
        by_handle = {id(v.handle): v for v in concrete.variables if v.dtype != tf.string}
        first = len(concrete.graph.inputs) - len(concrete.captured_inputs)
        captured = {
            position: by_handle[id(handle)]
            for position, handle in enumerate(concrete.captured_inputs, first)
            if id(handle) in by_handle
        }
        assigned = assigned_inputs(concrete.graph)
        return cls(
            frozenset(op.type for op, _ in ops),
            frozenset(found for _, found in ops) - {Kind.PURE},
            list(captured.values()),
            [variable for position, variable in captured.items() if position in assigned],
            any(tensor.dtype == tf.string for op, _ in ops for tensor in op.inputs),
            any(
                found is Kind.OPAQUE and any(tensor.dtype == tf.resource for tensor in op.inputs)
                for op, found in ops
            ),
        )

    @property
    def only_reads(self) -> bool:
        """Whether running the function twice is the same as running it once."""
        return not self.written and not self.kinds & {Kind.RANDOM, Kind.OPAQUE}
