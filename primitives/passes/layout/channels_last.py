"""conv(x) in any layout -> transpose(conv(transpose(x))) in NHWC, the CPU kernels' layout.

The transposes then sink through the layers that follow, and cancel at the next convolution.

The dimension numbers only label axes, so the new ones describe the same sums.
"""

from jax import lax

from ...ir import Editor, Node, Value, inverse, matches


def _channels_last(rank: int) -> lax.ConvDimensionNumbers:
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def is_channels_last(conv: Node) -> bool:
    return tuple(map(tuple, conv.params["dimension_numbers"])) == _channels_last(conv.output.ndim)


@matches("conv_general_dilated")
def convolution(edit: Editor, node: Node) -> Value | None:
    if is_channels_last(node):
        return None
    x, kernel = node.inputs
    numbers, wanted = node.params["dimension_numbers"], _channels_last(x.ndim)
    (n, c, *space), (o, i, *window), (out_n, out_c, *out_space) = numbers
    order = [out_n, *out_space, out_c]
    operands = [edit.transpose(x, [n, *space, c]), edit.transpose(kernel, [*window, i, o])]
    result = edit.copy(
        node, operands, [node.output.shape[axis] for axis in order], dimension_numbers=wanted
    )
    return edit.transpose(result, inverse(order))


@matches("conv_general_dilated")
def one_dimensional(edit: Editor, node: Node) -> Value | None:
    """A 1-D convolution is a 2-D one of height 1; doing that here lets its bias fuse."""
    if node.output.ndim != 3:
        return None
    (x, kernel), (batch, *rest) = node.inputs, node.output.shape
    (stride,) = node.params["window_strides"]
    ones = {k: (1, *node.params[k]) for k in ("lhs_dilation", "rhs_dilation")}
    result = edit.copy(
        node,
        [edit.reshape(x, (x.shape[0], 1, *x.shape[1:])), edit.reshape(kernel, (1, *kernel.shape))],
        (batch, 1, *rest),
        window_strides=(stride, stride),  # the depthwise kernel wants equal ones
        padding=((0, 0), *node.params["padding"]),
        dimension_numbers=_channels_last(4),
        **ones,
    )
    return edit.reshape(result, node.output.shape)


PATTERNS = (convolution, one_dimensional)
