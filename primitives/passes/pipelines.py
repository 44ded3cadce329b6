"""The passes that each target runs, in their order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..ir import Graph, Pattern, profiles, sweep
from . import simplify
from .layers import (
    activations,
    clip,
    idle_mask,
    join_splits,
    layer_norm,
    leaky_relu,
    mean,
    merge_lookups,
    softmax,
    summed_operands,
    uniform,
)
from .layout import (
    broadcast_operands,
    channels_last,
    early_slice,
    flip_kernel,
    keep_apart,
    lazy_broadcast,
    matmul,
    sink_reshapes,
    sink_transposes,
)
from .lite import builtin_activations, division, unsigned_scatter
from .loops import batch_steps, cache_layout, hoist, run_forwards, update_in_place
from .lower import complex_pairs
from .weights import bfloat16, fold_affine, int8
from .xla import matrix_vector, transposed_convolution, windows, winograd


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph], None]
    precision: str | None = None  # if set, the pass runs only where the user asked for this one


class Pipeline(NamedTuple):
    """The weights are folded between the two stages, so only the first may rearrange one.

    The XLA form of a model branches off there, and so reads the same stored arrays.
    """

    shared: Sequence[Pass]
    own: Sequence[Pass]
    in_rules: Sequence[Pass] = ()  # what a rule that is written in JAX needs before `MINIMAL`


def optimize(graph: Graph, pipeline: Sequence[Pass], precision: str | None = None) -> None:
    for step in pipeline:
        if step.precision in (None, precision):
            step.run(graph)


def only(*patterns: Pattern) -> Callable[[Graph], None]:
    """One sweep of these patterns alone, for those whose work a simplification would undo."""
    return lambda graph: sweep(graph, patterns)


def tidily(*patterns: Pattern) -> Callable[[Graph], None]:
    """One sweep of these patterns, which see each node after it was simplified."""
    return only(*simplify.PATTERNS, *lazy_broadcast.PATTERNS, *patterns)


_HOIST = Pass("hoist invariants", hoist.hoist_invariants)

# Every graph gets this much, even that of a rule which is written in JAX.
MINIMAL = [Pass("simplify", tidily(uniform.scale_to_bounds)), _HOIST]

_SLICE_EARLY = Pass("slice early", early_slice.slice_early)

# Layers are recognized while they still have the shapes that their authors gave them.
_RECOGNIZE = [
    *MINIMAL,
    _SLICE_EARLY,
    Pass(
        "fuse activations",
        tidily(clip.clip, leaky_relu.leaky_relu, activations.activation, mean.mean),
    ),
    Pass("merge splits and lookups", tidily(join_splits.add, merge_lookups.merge)),
]
_FUSE_FOR_ONEDNN = Pass(
    "fuse softmax and layer norm",
    tidily(softmax.large_softmax, sink_reshapes.through_statistics, *layer_norm.PATTERNS),
)

# The transposes and reshapes that these add then cancel each other.
_LAY_OUT = [
    Pass("batch the steps of scans", batch_steps.batch_steps),
    Pass("lay out caches", cache_layout.lay_out_caches),
    Pass(
        "choose layouts",
        tidily(
            *channels_last.PATTERNS,
            *matmul.PATTERNS,
            *sink_transposes.PATTERNS,
            *sink_reshapes.PATTERNS,
            layer_norm.flatten_rows,
        ),
    ),
]
_SINK_RESHAPES = Pass("sink reshapes", tidily(*sink_reshapes.PATTERNS))

# Work moves into the weights, and what remains is spelled as the runtime's fusions expect.
_FOLD = [
    Pass(
        "fold scales", tidily(fold_affine.fold, broadcast_operands.merge_scales, mean.in_two_stages)
    ),
    Pass(
        "spell dense layers",
        tidily(fold_affine.bias_add, matmul.store_inputs_first, simplify.transpose_of_unit_axes),
    ),
]
_NARROW = Pass("narrow to bfloat16", tidily(bfloat16.narrow), precision="bfloat16")

_FLIP_KERNELS = Pass("flip kernels", only(flip_kernel.flip_kernel))
_FOR_TENSORFLOW = [
    *_RECOGNIZE,
    _FUSE_FOR_ONEDNN,
    *_LAY_OUT,
    _SINK_RESHAPES,
    *_FOLD,
    _NARROW,
    _FLIP_KERNELS,
    Pass(
        "put batch axes first",
        only(*simplify.PATTERNS, matmul.batch_axes_first, simplify.transpose_of_unit_axes),
    ),
    _HOIST,
]

_KEEP_APART = (broadcast_operands.lengthen_rows, keep_apart.swish, keep_apart.bias)
_MARK_SUMS = Pass("mark summed operands", summed_operands.mark_summed_operands)
_FOR_UINT32 = (division.divide_by_shifting, unsigned_scatter.as_signed)
_RUN_FORWARDS = Pass("run scans forwards", run_forwards.run_forwards)
_SPLIT_FOR_LITE = Pass("split complex numbers", complex_pairs.split_all_but_basic_ffts)

PIPELINES = {
    profiles.PORTABLE: Pipeline(
        _FOR_TENSORFLOW,
        [Pass("avoid slow kernels", only(*_KEEP_APART)), _MARK_SUMS, _HOIST],
    ),
    profiles.EXECUTOR: Pipeline(
        _FOR_TENSORFLOW,
        [
            Pass(
                "avoid slow kernels and idle masks",
                only(*_KEEP_APART, keep_apart.bias_of_long_sums, idle_mask.skip),
            ),
            _MARK_SUMS,
            Pass("update loop state in place", update_in_place.update_in_place),
            Pass("widen small int8 weights before loops", int8.widen_before_loops),
            _HOIST,
        ],
    ),
    profiles.LITE: Pipeline(
        [
            _SPLIT_FOR_LITE,
            *_RECOGNIZE,
            Pass("use builtins", tidily(*builtin_activations.PATTERNS, *_FOR_UINT32)),
            *_LAY_OUT,
            _SINK_RESHAPES,
            *_FOLD,
            _NARROW,
            _FLIP_KERNELS,
            _HOIST,
        ],
        [_MARK_SUMS],
        in_rules=[_SPLIT_FOR_LITE],
    ),
    profiles.ONNX: Pipeline(
        [
            Pass("split complex numbers", complex_pairs.split_complex),
            *_RECOGNIZE,
            Pass(
                "use ONNX's ops",
                tidily(
                    softmax.softmax,
                    builtin_activations.elu,
                    builtin_activations.log_softmax,
                    sink_reshapes.through_statistics,
                    *layer_norm.PATTERNS,
                ),
            ),
            *_LAY_OUT,
            _SINK_RESHAPES,
            *_FOLD,
            _FLIP_KERNELS,
            _HOIST,
        ],
        [Pass("lengthen short rows", only(broadcast_operands.lengthen_rows)), _RUN_FORWARDS],
        in_rules=[_RUN_FORWARDS],
    ),
}

# XLA fuses layers by itself, so a program that has no plain form beside it needs only layouts.
XLA = Pipeline(
    [*MINIMAL, _SLICE_EARLY, *_LAY_OUT, _SINK_RESHAPES],
    [
        Pass(
            "avoid XLA's slow kernels",
            only(
                flip_kernel.unflip_kernel,
                windows.depthwise,
                windows.pool,
                winograd.convolution,
                transposed_convolution.by_phases,
                matrix_vector.product,
            ),
        ),
        _HOIST,
    ],
)
