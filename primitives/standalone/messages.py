"""The message of a check, as text around the values that are known only when it fails."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Field(NamedTuple):
    """`format(values[slot][path], spec)`."""

    slot: int
    path: tuple[int, ...]
    spec: str


type Message = tuple[str | Field, ...]

_MARK = "\0field {}\0"


def template(exception: Callable[[list[Any]], Exception], avals: Mapping[int, Any]) -> Message:
    """Has the exception format stand-ins for the values in these slots, and finds them again."""
    fields: list[Field] = []
    text = str(exception([_StandIn(fields, aval, slot) for slot, aval in avals.items()]))
    parts = re.split(_MARK.format(r"(\d+)"), text)
    return tuple(fields[int(part)] if index % 2 else part for index, part in enumerate(parts))


class _StandIn:
    def __init__(
        self, fields: list[Field], aval: Any, slot: int, path: tuple[int, ...] = ()
    ) -> None:
        self._fields, self._aval, self._slot, self._path = fields, aval, slot, path

    def __format__(self, spec: str) -> str:
        self._fields.append(Field(self._slot, self._path, spec))
        return _MARK.format(len(self._fields) - 1)

    def __repr__(self) -> str:
        return format(self)

    def __getitem__(self, index: int) -> _StandIn:
        return _StandIn(self._fields, self._aval, self._slot, (*self._path, index))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._aval, name)  # such as `shape`
