"""Reading jaxprs and symbolic sizes."""

import contextlib
import os
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from jax._src import source_info_util, xla_metadata
from jax.extend import core

NO_MESH = jax.sharding.AbstractMesh((), ())
_LIBRARIES = sysconfig.get_path("purelib")
_PACKAGE = Path(__file__).parents[2]
_OUR_FOLDERS = tuple(
    f"{(_PACKAGE / name).resolve()}{os.sep}"
    for name in (".", "primitives", "_call_tf", "saved_models")
)

# A factor is a variable's name, or an operation's name with its operands.
type Factor = str | tuple[str, tuple[Any, ...]]


def dimension_terms(dim: Any) -> Iterator[tuple[int, list[Factor]]]:
    """A symbolic size as a sum of `coefficient * product(factors)`."""
    for term, coefficient in dim._sorted_terms:
        yield (
            coefficient,
            [
                factor.var or (factor.operation, factor.operands)
                for factor, power in term._factors
                for _ in range(power)
            ],
        )


def dimension_variables(dim: Any) -> set[str]:
    return dim._get_vars() if hasattr(dim, "_get_vars") else set()


def source_line(*nested: core.JaxprEqn) -> str:
    """Where the user's code made an equation; failing that, where a library's did.

    A traceback stops at the enclosing `jit`, so the equation is followed by those that call it.
    """
    frames = [
        frame
        for eqn in nested
        for frame in source_info_util.user_frames(eqn.source_info.traceback)
        if not frame.file_name.startswith(_OUR_FOLDERS)
    ]
    own = (frame for frame in frames if not frame.file_name.startswith((_LIBRARIES, "<frozen")))
    frame = next(own, frames[0] if frames else None)
    return f"{frame.file_name}:{frame.start_line}" if frame else "an unknown line"


def module_path(*nested: core.JaxprEqn) -> str:
    """The named scopes around an equation, such as "Encoder/Dense_0", as Flax and Haiku make."""
    stacks = (eqn.source_info.name_stack.stack for eqn in reversed(nested))
    return "/".join(
        s.name for stack in stacks for s in stack if isinstance(s, source_info_util.Scope)
    )


def place(*nested: core.JaxprEqn) -> str:
    """An equation's source line, and its module path, since all blocks of a model share a line."""
    path = module_path(*nested)
    return source_line(*nested) + (f" (in {path})" if path else "")


@contextlib.contextmanager
def like_equation(eqn: core.JaxprEqn, *, unsharded: bool) -> Iterator[None]:
    """Gives new equations this one's source line, name scopes and settings, such as its mesh."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (
        source_info_util.user_context(eqn.source_info.traceback, name_stack=names),
        eqn.ctx.manager,
        jax.sharding.use_abstract_mesh(NO_MESH) if unsharded else contextlib.nullcontext(),
    ):
        yield


def call_with_metadata(params: Mapping[str, Any], fn: Callable[[], Any]) -> Any:
    """Calls `fn` as the body of an `xla_metadata_call` with these parameters."""
    return xla_metadata.xla_metadata_call(fn, **dict(params["xla_metadata"]))()


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    consts, carry, _ = params["ft_in"].unpack()
    return len(list(consts)), len(list(carry))
