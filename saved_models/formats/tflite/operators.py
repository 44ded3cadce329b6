"""The ops of a TFLite file."""

import collections
import dataclasses
from collections.abc import Iterator

from jax2tf._base.errors import import_extra


@dataclasses.dataclass(frozen=True)
class Operator:
    index: int  # in its subgraph
    name: str
    is_custom: bool
    output: str


def read_operators(content: bytes) -> Iterator[Operator]:
    schema = import_extra("ai_edge_litert.schema_py_generated", "tflite")
    builtins = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
    model = schema.Model.GetRootAs(content)
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for index in range(graph.OperatorsLength()):
            op = graph.Operators(index)
            code = model.OperatorCodes(op.OpcodeIndex())
            custom = (code.CustomCode() or b"").decode()
            output = graph.Tensors(op.Outputs(0)).Name().decode() if op.OutputsLength() else ""
            yield Operator(index, custom or builtins[code.BuiltinCode()], bool(custom), output)


def count_operators(content: bytes) -> dict[str, int]:
    return dict(collections.Counter(op.name for op in read_operators(content)).most_common())
