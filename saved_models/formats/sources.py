"""Finding the user's equations behind the ops that a converter or a runtime refuses."""

import re
from collections.abc import Mapping
from typing import NoReturn

from jax2tf._base.errors import ConversionError
from jax2tf._compat.jax.jaxprs import place
from jax2tf.primitives.ir import Graph

_MAX_LINES = 10


class Sources:
    """Puts a number in the names of each node's ops, so make it before the graph is emitted."""

    def __init__(self, graph: Graph, runtime: str) -> None:
        nodes = [node for node in graph.walk() if node.site.equations]
        for number, node in enumerate(nodes):
            node.site = node.site._replace(scope=f"{node.site.scope}/eqn{number}")
        self._sites, self._runtime = [node.site.equations for node in nodes], runtime

    def named_in(self, text: str) -> list[str]:
        """The equations behind the ops that a text names, by each name's innermost number."""
        numbers = map(int, re.findall(r"eqn(\d+)(?![^\s;]*eqn\d)", text))
        sites = [self._sites[number] for number in numbers if number < len(self._sites)]
        return list(dict.fromkeys(f"{s[0].primitive.name} at {place(*s)}" for s in sites))

    def refuse(
        self, names_by_cause: Mapping[str, str], advice: str = "Write them with other operations."
    ) -> NoReturn:
        lines = [
            f"  {source}: {cause:.200}\n"
            for cause, names in names_by_cause.items()
            for source in self.named_in(names) or ["the model"]
        ]
        text = "".join(lines[:_MAX_LINES])
        raise ConversionError(
            f"these equations do not work in {self._runtime}:\n{text}{advice}"
        ) from None
