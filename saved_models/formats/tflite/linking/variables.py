"""State as resource variables, which the signatures of one interpreter share.

A signature reads them first and assigns to them last, so a call that fails changes none.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ..tables import Op
from .editor import Editor, Subgraph

RESET_SIGNATURE = "reset"
_BROADCAST_VERSION = 2  # the first that LiteRT has


@dataclasses.dataclass(eq=False)
class Variable:
    name: str  # unique in the file
    initial: np.ndarray


class Variables:
    """Adds the subgraph that gives them their initial values, on the first call of any other."""

    def __init__(self, edit: Editor, variables: Sequence[Variable]) -> None:
        self._edit, self._variables = edit, variables
        self._initializer = self._add_initializer("initialize")

    def connect(
        self, graph: Subgraph, reads: dict[Variable, int], writes: dict[Variable, int]
    ) -> None:
        """Fills the tensors of `reads` from their variables, and stores those of `writes`."""
        edit = self._edit
        used = {tensor for op in graph.operators for tensor in op.inputs}
        used.update(graph.outputs, writes.values())
        reads = {variable: tensor for variable, tensor in reads.items() if tensor in used}
        if not reads and not writes:
            return
        options = edit.schema.CallOnceOptionsT(self._initializer)
        first, last = [edit.new_operator("CALL_ONCE", [], [], options)], []
        handles = {variable: self._handle(graph, variable) for variable in reads | writes}
        first += handles.values()
        for variable, tensor in reads.items():
            handle = handles[variable].outputs
            first.append(edit.new_operator("READ_VARIABLE", handle, [tensor]))
        for variable, tensor in writes.items():
            handle = handles[variable].outputs
            last.append(edit.new_operator("ASSIGN_VARIABLE", [*handle, tensor]))
        graph.operators = [*first, *graph.operators, *last]

    def add_reset_signature(self) -> None:
        # It has a subgraph of its own, since LiteRT frees the initializer's memory after its run.
        index = self._add_initializer(RESET_SIGNATURE)
        signature = self._edit.schema.SignatureDefT([], [], RESET_SIGNATURE, subgraphIndex=index)
        self._edit.model.signatureDefs.append(signature)

    def _add_initializer(self, name: str) -> int:
        edit = self._edit
        graph = edit.schema.SubGraphT([], [], [], [], name)
        for variable in self._variables:
            handle = self._handle(graph, variable)
            graph.operators.append(handle)
            value = self._initial_value(graph, variable)
            graph.operators.append(edit.new_operator("ASSIGN_VARIABLE", [*handle.outputs, value]))
        edit.model.subgraphs.append(graph)
        return len(edit.model.subgraphs) - 1

    def _handle(self, graph: Subgraph, variable: Variable) -> Op:
        edit, schema = self._edit, self._edit.schema
        like = schema.TensorT([], schema.TensorType.RESOURCE, name=variable.name, hasRank=True)
        options = schema.VarHandleOptionsT("", variable.name)
        return edit.new_operator("VAR_HANDLE", [], [edit.add_tensor(graph, like)], options)

    def _initial_value(self, graph: Subgraph, variable: Variable) -> int:
        """An array of one value, such as an empty cache, takes no room in the file."""
        edit, array, name = self._edit, variable.initial, f"{variable.name}/initial"
        elements = np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8)
        if array.size == 1 or (elements != elements[0]).any():
            return edit.add_constant(graph, array, name)
        element = edit.add_constant(graph, array.flat[:1], f"{name}/element")
        shape = edit.add_constant(graph, np.array(array.shape, np.int32), f"{name}/shape")
        tensor = edit.add_tensor(
            graph, graph.tensors[element], name=name, shape=list(array.shape), buffer=0
        )
        graph.operators.append(
            edit.new_operator("BROADCAST_TO", [element, shape], [tensor], None, _BROADCAST_VERSION)
        )
        return tensor
