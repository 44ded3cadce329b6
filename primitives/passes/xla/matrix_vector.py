"""x @ w.T -> (w @ x.T).T, where x has one row.

XLA would transpose all of w first, which takes several times as long as the product. This is for
weights that cannot be stored the other way round: tied embeddings, and the arguments of `convert`.
"""

import jax
import jax.numpy as jnp
from jax import lax

from ...ir import Editor, Node, Value, matches
from ...ir.evaluate import bind

_LARGE = 2**14  # elements of w


@matches("dot_general", dtype="float32")
def product(edit: Editor, node: Node) -> Value | None:
    x, w = node.inputs
    if x.ndim != 2 or tuple(node.params["dimension_numbers"][0][0]) != (1,):
        return None
    if not reads_transposed_at_one_row(node) or {x.dtype, w.dtype} != {node.output.dtype}:
        return None

    def multiply(x: jax.Array, w: jax.Array) -> jax.Array:
        def exchanged() -> jax.Array:
            column = lax.optimization_barrier(x.T)
            return lax.optimization_barrier(lax.dot(w, column)).T

        # XLA knows the size when it compiles, and keeps one side.
        return lax.cond(jnp.asarray(x.shape[0]) == 1, exchanged, lambda: bind(node, x, w)[0])

    return edit.fused("xla.matrix_vector", node.inputs, node.output.shape, fn=multiply)


def reads_transposed_at_one_row(node: Node) -> bool:
    """Whether the product has a large transposed matrix, and one row for each example."""
    x, w = node.inputs
    contracted, batch = node.params["dimension_numbers"]
    is_transposed = w.ndim == 2 and not batch[0] and tuple(contracted[1]) == (1,)
    return is_transposed and w.known_size >= _LARGE and x.known_size == w.shape[1]
