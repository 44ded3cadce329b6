"""The dicts, lists and tuples that tf.Module and Keras wrap, which are no pytrees to JAX."""

import jax

from .._compat.tensorflow import tf_runtime
from .types import PyTree


def is_wrapper(node: object) -> bool:
    kind = type(node)
    is_from_keras = kind.__name__ in ("TrackedDict", "TrackedList")
    return is_from_keras or kind in tf_runtime.TRACKING_WRAPPERS


def untracked(tree: PyTree) -> PyTree:
    """The same pytree, with plain containers in place of wrapped ones."""
    leaves, structure = jax.tree.flatten(tree, is_wrapper)
    if not any(map(is_wrapper, leaves)):
        return tree
    plain = lambda node: untracked(tf_runtime.untracked(node)) if is_wrapper(node) else node
    return jax.tree.unflatten(structure, map(plain, leaves))
