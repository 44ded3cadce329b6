"""A `jax.export.Exported` in the place of a Python function."""

from collections.abc import Sequence
from typing import Any

import jax

from .._base.dtypes import to_jax, to_tf
from .._base.types import PyTree
from .._compat.jax.exports import boundary_shardings
from .arguments import Operand


class ExportedFunction:
    """Gives an Exported, which compares by value, an identity to be cached under."""

    def __init__(self, exported: jax.export.Exported) -> None:
        self.exported: Any = exported
        self.__name__ = exported.fun_name

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        leaves, tree = jax.tree.flatten((args, kwargs))

        def call(*leaves: jax.Array) -> PyTree:
            args, kwargs = jax.tree.unflatten(tree, leaves)
            return self.exported.call(*args, **kwargs)

        arguments, results = boundary_shardings(self.exported)
        if self.exported.in_tree != tree or not any([*arguments, *results]):
            return call(*leaves)
        out_shardings = self.exported.out_tree.unflatten(results)
        return jax.jit(call, in_shardings=tuple(arguments), out_shardings=out_shardings)(*leaves)

    def avals_for(self, names: Sequence[str], operands: Sequence[Operand]) -> list[Any]:
        """The types that it was exported for, if the operands can be cast to them."""
        for name, operand, aval in zip(names, operands, self.exported.in_avals, strict=True):
            given, wanted = operand.tf_dtype, to_tf(aval.dtype)
            is_promoted = operand.weak_type and (given.is_integer or not wanted.is_integer)
            if wanted not in (given, to_tf(operand.aval(name, ()).dtype)) and not is_promoted:
                raise TypeError(
                    f"input '{name}' is {given.name}, but the model expects {wanted.name}."
                )
        return list(self.exported.in_avals)


def is_64_bit(exported: jax.export.Exported | None) -> bool:
    """Whether JAX has 64-bit types now, or had them when this function was exported."""
    avals = [*exported.in_avals, *exported.out_avals] if exported else []
    return bool(jax.enable_x64.value) or any(to_jax(a.dtype) != a.dtype for a in avals)
