"""What `save` asks of a model library. Each one answers in a file of `libraries/`."""

import contextlib
import dataclasses
import importlib
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend import core

from jax2tf._base.types import PyTree
from jax2tf._convert import positional_names

from . import libraries
from .object_graph import Path
from .parameters import Origin, Parameter

type Keys = dict[str, jax.Array]


class Library(Protocol):
    """A file of `libraries/`. `flax_nnx.py` is imported if the user has imported `flax.nnx`."""

    # The objects whose arrays a call may change, or that do not show their arrays as pytrees.
    STATEFUL: tuple[type, ...]

    def stores(self, found: Sequence[Found]) -> list[Store]:
        """The stores for the `STATEFUL` objects that the model can reach, which may be none."""

    def convention(self, fn: Any, params: PyTree) -> Convention | None:
        """How to call `fn`, if it is a model of this library that is no plain function."""


class Found(NamedTuple):
    path: Path
    item: Any
    origin: Origin


class Store(Protocol):
    """A place where a library keeps arrays."""

    parameters: Sequence[Parameter]

    def lend(self, call: Call) -> contextlib.AbstractContextManager[None]:
        """Makes the model use `call.values`, and afterwards puts the new values there."""

    def warnings(self, jaxpr: core.Jaxpr, written: Sequence[Parameter]) -> list[str]:
        """What the author may not have meant, given the traced call and the state it changes."""
        return []


@dataclasses.dataclass
class Call:
    """One traced call of a model, which its stores prepare and then read."""

    values: dict[Parameter, jax.Array]
    per_example: bool
    # What the model is to use in place of the user's own objects, by their ids.
    stand_ins: dict[int, object] = dataclasses.field(default_factory=dict)
    # The copies that hold the stand-ins, and what they returned.
    fn: Any = None
    params: PyTree = None
    outputs: PyTree = None
    # `params` as the model got them. It may edit its own containers, and that is no state.
    given_params: PyTree = None
    # The next call's value for those of its arrays that are state, by their ids.
    successors: dict[int, jax.Array] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Convention:
    """How a plain function is called. A library's subclass overrides what differs."""

    fn: Callable[..., Any]
    params: PyTree

    # Whether it may be written for one example, and leave the batch to `jax.vmap`.
    may_take_one_example = False

    def seeds(self) -> Keys:
        """The first value of each key that the model takes from its caller."""
        return {}

    def argument_names(self, count: int) -> list[str]:
        """The names of the `count` arguments that clients provide, as far as they are known."""
        return self.without_params(positional_names(self.fn))

    def input_names(self, arguments: tuple[PyTree, ...]) -> list[str] | None:
        """A name for each leaf of `arguments`, if the model has its own."""
        return None

    def without_params(self, names: list[str]) -> list[str]:
        return names if self.params is None else names[1:]

    def invoke(self, call: Call, args: Sequence[PyTree], keys: Keys) -> PyTree:
        if self.params is None:
            return call.fn(*args)
        return call.fn(call.params, *args)


def libraries_in_use() -> list[Library]:
    """No model is from a library that the user has not imported."""
    modules = sys.modules.copy()
    imported = {name.replace(".", "_") for name in modules if modules[name] is not None}
    return [
        importlib.import_module(f"{libraries.__name__}.{file.name}")
        for file in pkgutil.iter_modules(libraries.__path__)
        if file.name in imported
    ]
