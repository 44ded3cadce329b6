"""A jaxpr as a graph that passes can read and edit. It knows no TensorFlow.

The names here are what any pass is written with. `algebra`, `cost`, `evaluate` and `profiles` serve
only some, and are imported by name.
"""

from .axes import Dim, axis_groups, free_axes, inverse, is_static, known_size, regroup
from .editor import Editor, Pattern, matches, sweep
from .graph import LOOPS, Aval, DType, Graph, Node, Value, constant, from_jaxpr, inline, trace
from .matching import behind, both_orders, broadcast_shape, plain_slice, producer, scalar_of
from .traits import REDUCTIONS, UPDATES, VIEWS, is_elementwise, is_plain

__all__ = [
    "LOOPS",
    "REDUCTIONS",
    "UPDATES",
    "VIEWS",
    "Aval",
    "DType",
    "Dim",
    "Editor",
    "Graph",
    "Node",
    "Pattern",
    "Value",
    "axis_groups",
    "behind",
    "both_orders",
    "broadcast_shape",
    "constant",
    "free_axes",
    "from_jaxpr",
    "inline",
    "inverse",
    "is_elementwise",
    "is_plain",
    "is_static",
    "known_size",
    "matches",
    "plain_slice",
    "producer",
    "regroup",
    "scalar_of",
    "sweep",
    "trace",
]
