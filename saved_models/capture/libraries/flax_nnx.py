"""Flax NNX. A model is called as it is, and changes its own variables."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
from flax import nnx

from jax2tf._base.types import PyTree

from ..library import Call, Found, Store
from ..parameters import Parameter, name_of_path

STATEFUL = (nnx.Module, nnx.Rngs, nnx.RngStream, nnx.Variable)


def stores(found: Sequence[Found]) -> list[Store]:
    return [_Graph(found)] if found else []


def convention(fn: object, params: PyTree) -> None:
    return None


class _Graph(Store):
    """All reachable NNX objects as one graph, so that what they share stays shared."""

    def __init__(self, found: Sequence[Found]) -> None:
        self._nodes = [entry.item for entry in found]
        # The state keeps the variables alive, and with them their ids.
        self._graph, self._state = nnx.split(self._nodes)
        self.parameters = [
            Parameter(
                name_of_path([*found[index].path, *path]),
                leaf,
                key=(id(variable), number),
                trainable=isinstance(variable, nnx.Param),
                origin="seed" if isinstance(variable, nnx.RngState) else found[index].origin,
            )
            for (index, *path), variable in self._flat(self._state).items()
            for number, leaf in enumerate(jax.tree.leaves(variable))
        ]

    @contextlib.contextmanager
    def lend(self, call: Call) -> Iterator[None]:
        values = [call.values[parameter] for parameter in self.parameters]
        nodes = nnx.merge(self._graph, jax.tree.unflatten(jax.tree.structure(self._state), values))
        call.stand_ins.update(zip(map(id, self._nodes), nodes))
        yield
        after = self._flat(nnx.state(nodes))  # `sow` may have added more
        values = jax.tree.leaves([after[path] for path in self._flat(self._state)])
        call.values.update(zip(self.parameters, values, strict=True))

    @staticmethod
    def _flat(state: PyTree) -> dict[PyTree, PyTree]:
        return dict(nnx.to_flat_state(state))
