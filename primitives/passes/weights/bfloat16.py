"""precision="bfloat16": convolutions and matrix products take and give bfloat16.

Biases, activations and views stay in bfloat16 between two products, which keeps their fusions and
saves the casts. Sums, norms, softmax and residual additions stay in float32.

    x @ w  ->  float32(bfloat16(x) @ bfloat16(w))

This changes values, so it runs only on request, and spares a product of the highest precision.
"""

import jax.numpy as jnp
import numpy as np

from ...ir import Editor, Node, Value, behind

_BFLOAT16 = np.dtype(jnp.bfloat16)
_FOLLOWERS = (
    *("fused.bias_add", "fused.clip", "fused.gelu", "fused.tanh_gelu", "fused.hard_swish"),
    *("fused.leaky_relu", "reshape", "transpose", "slice", "reduce_window_max"),
)


def _narrow_source(value: Value) -> Value | None:
    source = behind(value, "convert_element_type")
    return source if source.dtype == _BFLOAT16 and value.dtype == "float32" else None


def narrow(edit: Editor, node: Node) -> Value | None:
    if not node.inputs or any(value.dtype != "float32" for value in (*node.inputs, *node.outputs)):
        return None
    if node.op in ("dot_general", "conv_general_dilated"):
        if "HIGHEST" in str(node.params["precision"]):
            return None
        params = {"preferred_element_type": _BFLOAT16, "precision": None}
    elif node.op in _FOLLOWERS and _narrow_source(node.inputs[0]):
        params = {}
    else:
        return None
    operands = [_narrow_source(value) or edit.cast(value, _BFLOAT16) for value in node.inputs]
    return edit.cast(edit.copy(node, operands, node.output.shape, _BFLOAT16, **params), "float32")
