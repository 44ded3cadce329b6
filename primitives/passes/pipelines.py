"""The rewrites that make graphs fast, and the order in which they run."""

import dataclasses

from ..ir.cost import Halving
from ..ir.editor import Pattern, sweep
from ..ir.graph import Graph, Value
from . import simplify
from .layers import (
    activations,
    clip,
    idle_mask,
    join_splits,
    layer_norm,
    mean,
    merge_lookups,
    softmax,
    uniform,
)
from .layers.leaky_relu import leaky_relu
from .layers.summed_operands import mark_summed_operands
from .layout import (
    broadcast_operands,
    channels_last,
    gather_rows,
    keep_apart,
    lazy_broadcast,
    matmul,
    pointwise,
    sink_reshapes,
    sink_transposes,
)
from .layout.flip_kernel import flip_kernel
from .lite import builtin_activations
from .lite.division import divide_by_shifting
from .loops.batch_steps import batch_steps
from .loops.cache_layout import lay_out_caches
from .loops.hoist import hoist_invariants
from .loops.update_in_place import update_in_place
from .weights import bfloat16, fold_affine, recurrent_halves, two_lanes


@dataclasses.dataclass(frozen=True)
class Options:
    frozen: frozenset[Value] = frozenset()
    precision: str | None = None
    lite: bool = False
    fuse: bool = True
    portable: bool = True  # whether XLA or another runtime's converter may read the graph
    halving: Halving = Halving.NONE


def optimize(graph: Graph, options: Options) -> None:
    def run(*patterns: Pattern) -> None:
        sweep(graph, (*simplify.PATTERNS, *lazy_broadcast.PATTERNS, *patterns), options.frozen)

    run(*uniform.PATTERNS)
    hoist_invariants(graph)
    if not options.fuse:
        return

    # Recognize layers while they still have the shapes that their authors gave them.
    run(*clip.PATTERNS, leaky_relu, *activations.PATTERNS, *mean.PATTERNS)
    run(join_splits.add, merge_lookups.merge)
    if options.lite:
        run(softmax.lite_softmax, *builtin_activations.PATTERNS, divide_by_shifting)
    else:
        run(softmax.large_softmax, sink_reshapes.through_statistics, *layer_norm.PATTERNS)

    # Choose layouts, and let the transposes and reshapes that this adds cancel each other.
    batch_steps(graph)
    lay_out_caches(graph)
    run(
        *channels_last.PATTERNS,
        *matmul.PATTERNS,
        *sink_transposes.PATTERNS,
        *sink_reshapes.PATTERNS,
        layer_norm.flatten_rows,
    )
    as_products = [pointwise.pattern_for(graph)] if options.halving is Halving.BY_WORK else []
    run(*sink_reshapes.PATTERNS, *as_products)

    # Move work into the weights, and spell what remains as Grappler's fusions expect.
    run(fold_affine.fold, broadcast_operands.merge_scales, mean.in_two_stages)
    run(fold_affine.bias_add, matmul.store_inputs_first, simplify.transpose_of_unit_axes)
    if options.halving is not Halving.NONE:
        run(*two_lanes.patterns(options.halving), recurrent_halves.pattern_for(graph))
    if options.precision == "bfloat16":
        run(*bfloat16.PATTERNS)
    if not options.lite:
        native = () if options.portable else (*keep_apart.NOT_PORTABLE, idle_mask.skip)
        patterns = [broadcast_operands.lengthen_rows, *keep_apart.PATTERNS, *native]
        sweep(graph, patterns, options.frozen)
    mark_summed_operands(graph)
    sweep(graph, [flip_kernel], options.frozen)
    if not options.lite:
        moves = matmul.batch_axes_first, simplify.transpose_of_unit_axes, gather_rows.transpose
        sweep(graph, [*simplify.PATTERNS, *moves], options.frozen)
    if not options.portable:
        update_in_place(graph)
    hoist_invariants(graph)
