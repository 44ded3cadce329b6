"""Stores a transposed convolution's kernel as Conv2DBackpropInput reads it.

The rule for that op mirrors the kernel and exchanges its channel axes, on every call. Here the
opposite is done at export, and the two cancel.
"""

from jax import lax

from ...ir import Editor, Node, Value, matches


@matches("conv_general_dilated")
def flip_kernel(edit: Editor, node: Node) -> Value | None:
    if node.params.get("flipped"):
        return None
    (x, kernel), params = node.inputs, node.params
    plain = {*params["window_strides"], *params["rhs_dilation"], params["feature_group_count"]}
    if plain != {1} or set(params["lhs_dilation"]) <= {1} or not edit.is_own_weight(kernel):
        return None
    flipped = edit.apply(lambda w: lax.rev(w, range(w.ndim - 2)).mT, kernel)
    return edit.copy(node, [x, flipped], node.output.shape, flipped=True)
