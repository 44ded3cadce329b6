"""conv(dilated x, w) -> conv(dilated x, flip(w), flipped=True), with flip(w) made at export.

The rule for a transposed convolution mirrors the kernel and exchanges its channel axes, on every
call. Told that the kernel is `flipped`, it first undoes that, and the two steps cancel.
"""

import dataclasses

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


@matches("conv_general_dilated")
def unflip_kernel(edit: Editor, node: Node) -> Value | None:
    """For XLA, which reads the stored kernel too."""
    if not node.params.get("flipped"):
        return None
    x, kernel = node.inputs
    params = {key: value for key, value in node.params.items() if key != "flipped"}
    kernel = edit.apply(lambda w: lax.rev(w.mT, range(w.ndim - 2)), kernel)
    return edit.copy(dataclasses.replace(node, params=params), [x, kernel], node.output.shape)
