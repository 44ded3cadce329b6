"""A model from `jax2tf.load`, which knows what its inputs were called."""

from collections.abc import Mapping, Sequence

import jax

from jax2tf._base.types import PyTree
from jax2tf._call_tf import TfModel, declared_arguments

from ..library import Convention, Found, Store

STATEFUL = ()


def stores(found: Sequence[Found]) -> list[Store]:
    return []


def convention(fn: object, params: PyTree) -> Convention | None:
    return _Loaded(fn, params) if isinstance(fn, TfModel) and params is None else None


class _Loaded(Convention):
    fn: TfModel

    def argument_names(self, count: int) -> list[str]:
        names = list(declared_arguments(self.fn))
        return names if len(names) == count else []

    def input_names(self, arguments: tuple[PyTree, ...]) -> list[str] | None:
        names = jax.tree.leaves(list(declared_arguments(self.fn).values()))
        if len(names) != len(jax.tree.leaves(arguments)):
            return None
        match arguments:
            case [Mapping() as by_name] if by_name.keys() == set(names):
                return [path[0].key for path, _ in jax.tree.leaves_with_path(by_name)]
        return names
