"""Flax NNX. A model is called as it is, and changes its own variables."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
from flax import nnx
from jax.extend import core

from jax2tf._base.jaxprs import equations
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
        self._variable_ids = {
            Parameter(
                name_of_path([*found[index].path, *path]),
                leaf,
                key=(id(variable), number),
                trainable=isinstance(variable, nnx.Param),
                origin="seed" if isinstance(variable, nnx.RngState) else found[index].origin,
            ): id(variable)
            for (index, *path), variable in self._flat(self._state).items()
            for number, leaf in enumerate(jax.tree.leaves(variable))
        }
        self.parameters = list(self._variable_ids)

    @contextlib.contextmanager
    def lend(self, call: Call) -> Iterator[None]:
        values = [call.values[parameter] for parameter in self.parameters]
        nodes = nnx.merge(self._graph, jax.tree.unflatten(jax.tree.structure(self._state), values))
        call.stand_ins.update(zip(map(id, self._nodes), nodes))
        yield
        after = self._flat(nnx.state(nodes))  # `sow` may have added more
        values = jax.tree.leaves([after[path] for path in self._flat(self._state)])
        call.values.update(zip(self.parameters, values, strict=True))

    def warnings(self, jaxpr: core.Jaxpr, written: Sequence[Parameter]) -> list[str]:
        """A layer's mode counts only if the call shows it, since an argument may override it."""
        changed = {self._variable_ids.get(parameter) for parameter in written}
        draws = any(eqn.primitive.name == "random_bits" for eqn in equations(jaxpr))
        for _, layer in nnx.iter_graph(self._nodes):
            if not isinstance(layer, nnx.Module):
                continue
            settings = vars(layer)
            rate = settings.get("rate", settings.get("dropout_rate"))
            if settings.get("deterministic") is False and rate != 0 and draws:
                effect = "draws random numbers"
            elif settings.get("use_running_average") is False and not changed.isdisjoint(
                id(node) for _, node in nnx.iter_graph(layer)
            ):
                effect = "updates its statistics"
            else:
                continue
            return [
                f"the NNX model is in training mode, so its {type(layer).__name__} {effect} on "
                "each call. To serve it for inference, call model.eval() before saving."
            ]
        return []

    @staticmethod
    def _flat(state: PyTree) -> dict[PyTree, PyTree]:
        return dict(nnx.to_flat_state(state))
