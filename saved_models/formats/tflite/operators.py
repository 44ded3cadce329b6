"""The ops of a TFLite file."""

import collections
import dataclasses
from collections.abc import Iterator

from .flatbuffer import schema
from .tables import builtin_names


@dataclasses.dataclass(frozen=True)
class Operator:
    index: int  # in its subgraph
    name: str
    is_custom: bool
    output: str


def read_operators(content: bytes) -> Iterator[Operator]:
    builtins, model = builtin_names(), schema().Model.GetRootAs(content)
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for index in range(graph.OperatorsLength()):
            op = graph.Operators(index)
            code = model.OperatorCodes(op.OpcodeIndex())
            custom = (code.CustomCode() or b"").decode()
            output = graph.Tensors(op.Outputs(0)).Name().decode() if op.OutputsLength() else ""
            yield Operator(index, custom or builtins[code.BuiltinCode()], bool(custom), output)


def count_operators(content: bytes) -> dict[str, int]:
    return dict(collections.Counter(op.name for op in read_operators(content)).most_common())
