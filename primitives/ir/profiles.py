"""The targets that a graph can be written for, by what each can do and what it must be spared.

A rule asks `ctx.target` for one of these facts, and never which target it is. A new target is one
more `Profile` here, and its pipeline in `passes/pipelines.py`.
"""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Profile:
    """The defaults describe TensorFlow, for a graph that other runtimes' converters may read."""

    name: str
    runtime: str = "TensorFlow"  # as an error calls it

    # What the runtime has.
    has_all_dtypes: bool = True  # or else, only float32 and int32 have every kernel
    has_bit_ops: bool = True  # or else, only xor and a right shift, on up to 32 bits
    has_math_library: bool = True  # erf, gamma, inverse and hyperbolic functions, log1p, expm1
    has_erf: bool = True  # even without that library
    has_atan2: bool = True  # or else, it has atan
    has_bitcast: bool = True  # or else, only between integers of one width; and no signed shifts
    has_wide_division: bool = True  # of uint32 and 64-bit integers
    has_segment_ops: bool = True  # that drop negative rows; or else, scatters that accumulate
    has_open_kernels: bool = True  # convolutions whose kernel has a size that is not fixed
    has_dilated_same: bool = True  # "SAME" padding for a dilated kernel
    has_linear_algebra: bool = True  # factorizations, solvers and every FFT
    shares_buffers: bool = True  # in tensor lists, scatter updates and slices of whole rows
    has_rare_ops: bool = True  # such as Cumprod, ClipByValue, Rint and EnsureShape
    has_python: bool = True  # to call back into
    has_executor_ops: bool = False  # what no converter reads, such as DeviceIndex

    # What may process the graph, with faults that the rules work around.
    is_graph_def: bool = True  # which Grappler rewrites, and tf2onnx may read
    has_onednn: bool = True
    has_xla: bool = True
    matmul_drops_relu: bool = False  # by a matrix that is no constant; BatchMatMulV3 keeps it
    misfolds_casts_of_bools: bool = False  # `cast(b) < 0` becomes an op that has no such kernel
    fuses_textbook_forms: bool = False  # gelu and layer norm, if they divide by their square roots

    # The faults of its own kernels.
    sums_in_turn: bool = False  # along every axis, and in products and convolutions
    longest_row: int = 2**14  # that its kernels for a softmax or a norm sum without drifting
    saturates_integers: bool = False  # in sums and products along an axis, where JAX wraps around
    maximum_drops_nan: bool = False
    assumes_finite: bool = False  # in rsqrt, log, reductions to a maximum, and a few rewrites
    checks_maxima: bool = True  # whether one over an axis or a window gets a pass that finds NaN
    selects_slowly: bool = True  # so that an addition is the faster way to mask
    overwrites_loop_state: bool = False  # in order, so a value that changes place is lost


PORTABLE = Profile("portable")

LITE = Profile(
    "lite",
    runtime="TFLite",
    has_all_dtypes=False,
    has_bit_ops=False,
    has_math_library=False,
    has_erf=False,
    has_wide_division=False,
    has_open_kernels=False,
    has_linear_algebra=False,
    shares_buffers=False,
    has_rare_ops=False,
    has_python=False,
    is_graph_def=False,
    has_onednn=False,
    has_xla=False,
    matmul_drops_relu=True,
    misfolds_casts_of_bools=True,
    sums_in_turn=True,
    longest_row=4096,
    maximum_drops_nan=True,
    assumes_finite=True,
    checks_maxima=False,
    selects_slowly=False,
    overwrites_loop_state=True,
)

# What tf2onnx translates, and ONNX Runtime has kernels for.
ONNX = Profile(
    "onnx",
    runtime="ONNX",
    has_all_dtypes=False,
    has_math_library=False,
    has_atan2=False,
    has_bitcast=False,
    has_segment_ops=False,
    has_dilated_same=False,
    has_open_kernels=False,
    has_linear_algebra=False,
    has_rare_ops=False,
    has_python=False,
    has_onednn=False,
    has_xla=False,
    fuses_textbook_forms=True,
    saturates_integers=True,
)

# For TensorFlow's own executor, which a default SavedModel runs on.
EXECUTOR = Profile("executor", has_executor_ops=True)
