"""From the converter's pure functions to the signatures that a device calls."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from jax2tf.primitives.program import Weight

from ..flatbuffer import read_model, write_model
from .constants import propagate_weights
from .editor import Editor
from .empty_inputs import convolves, refuse_empty
from .sharing import share_weights
from .variables import RESET_SIGNATURE, Variable, Variables


@dataclasses.dataclass
class Ports:
    """The inputs and outputs of a converted function that its signature does not show, by name."""

    weights: dict[str, Weight] = dataclasses.field(default_factory=dict)
    reads: dict[str, Variable] = dataclasses.field(default_factory=dict)
    writes: dict[str, Variable] = dataclasses.field(default_factory=dict)
    checks: list[str] = dataclasses.field(default_factory=list)  # computed only so as to fail
    convolved: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # axes of inputs


def link(content: bytes, ports: Mapping[str, Ports], state: Sequence[Variable]) -> bytes:
    """`ports` has an entry for each signature of `content`."""
    edit = Editor(read_model(content))
    variables = Variables(edit, state) if state else None
    buffers: dict[Hashable, int] = {}
    for signature in edit.model.signatureDefs:
        graph = edit.model.subgraphs[signature.subgraphIndex]
        own = ports[signature.signatureKey.decode()]
        for name, weight in own.weights.items():
            if weight.key not in buffers:
                buffers[weight.key] = edit.add_buffer(weight.value)
            tensor = graph.tensors[_hide(name, signature.inputs, graph.inputs)]
            tensor.name, tensor.buffer = weight.name.encode(), buffers[weight.key]
        reads = {v: _hide(name, signature.inputs, graph.inputs) for name, v in own.reads.items()}
        writes = {v: _hide(n, signature.outputs, graph.outputs) for n, v in own.writes.items()}
        for name in own.checks:
            _hide(name, signature.outputs, graph.outputs)
        if variables:
            variables.connect(graph, reads, writes)
        for entry in signature.inputs if convolves(edit, graph) else ():
            if axes := own.convolved.get(entry.name.decode()):
                refuse_empty(edit, graph, entry.tensorIndex, axes)
    propagate_weights(edit)
    if variables and RESET_SIGNATURE not in ports:
        variables.add_reset_signature()
    share_weights(edit)
    edit.compact()
    return write_model(edit.model)


def _hide(name: str, entries: list[Any], tensors: list[int]) -> int:
    """Takes a tensor out of a signature's list and out of its subgraph's, and returns it."""
    entry = next(entry for entry in entries if entry.name.decode() == name)
    entries.remove(entry)
    tensors.remove(entry.tensorIndex)
    return entry.tensorIndex
