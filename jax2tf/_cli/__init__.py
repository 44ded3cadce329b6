"""The `jax2tf` command.

Each command is a module whose docstring is its help, with `ARGUMENTS`, `FLAGS` and
`run(flags, *arguments)`. `FLAGS` lists calls of absl's `DEFINE_` functions, which lack only their
`flag_values`. With `TAKES_UNKNOWN`, `run` gets whatever else was given. A command imports JAX and
TensorFlow inside `run`, so that help is instant.
"""

import sys
import textwrap
import traceback
from collections.abc import Sequence
from types import ModuleType

from absl import flags as absl

from .._base.errors import Error, VerificationError
from .._compat.tensorflow.startup import import_tensorflow_alone
from . import bench, export, inspect, retarget, serve, verify
from .errors import UsageError, checking_flags

_COMMANDS = {
    "export": export,
    "inspect": inspect,
    "verify": verify,
    "retarget": retarget,
    "bench": bench,
    "serve": serve,
}
_HELP_FLAGS = {"-h", "-help", "--help"}
_FAILED, _MISUSED, _MISMATCH, _INTERRUPTED = 1, 2, 3, 130


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command, given the arguments after the program's name, and returns its exit code."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if name in _HELP_FLAGS or name == "help":
        print(_overview())
        return 0
    if name not in _COMMANDS:
        problem = f"there is no command {name!r}" if name else "give a command"
        print(f"jax2tf: {problem}.\n\n{_overview()}", file=sys.stderr)
        return _MISUSED
    flags = absl.FlagValues()
    for define in _COMMANDS[name].FLAGS:
        define(flag_values=flags)
    absl.DEFINE_bool("traceback", False, "Show where an error came from.", flag_values=flags)
    if _HELP_FLAGS.intersection(arguments):
        print(_help(name, flags))
        return 0
    try:
        _run(name, flags, arguments)
    except (UsageError, absl.Error) as error:
        print(f"jax2tf {name}: {error}\nSee: jax2tf {name} --help", file=sys.stderr)
        return _MISUSED
    except (Error, OSError, MemoryError) as error:
        if flags.traceback:
            traceback.print_exc()
        print(f"jax2tf {name}: {error}", file=sys.stderr)
        return _MISMATCH if isinstance(error, VerificationError) else _FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
    return 0


def _run(name: str, flags: absl.FlagValues, arguments: list[str]) -> None:
    command = _COMMANDS[name]
    takes_unknown = getattr(command, "TAKES_UNKNOWN", False)
    with checking_flags():  # absl reads the text of a --flagfile
        _, *positional = flags([name, *arguments], known_only=takes_unknown)
    if len(positional) != len(command.ARGUMENTS) and not takes_unknown:
        expected = " and ".join(command.ARGUMENTS) or "only flags"
        raise UsageError(f"expected {expected}, but got {positional or 'nothing'}.")
    import_tensorflow_alone()
    command.run(flags, *positional)


def _about(command: ModuleType) -> str:
    return (command.__doc__ or "\n").strip()


def _overview() -> str:
    summaries = {name: _about(command).partition("\n")[0] for name, command in _COMMANDS.items()}
    return "\n".join(
        [
            "usage: jax2tf COMMAND [ARGUMENTS] [--help]\n",
            *(f"  {name:10}{summary}" for name, summary in summaries.items()),
            f"\nExit codes: 0 done, {_FAILED} failed, {_MISUSED} wrong arguments, "
            f"{_MISMATCH} the model gives wrong values.",
        ]
    )


def _help(name: str, flags: absl.FlagValues) -> str:
    command = _COMMANDS[name]
    usage = " ".join(["usage: jax2tf", name, *command.ARGUMENTS, "[FLAGS]"])
    lines = [usage, "", _about(command), ""]
    for flag in (flags[key] for key in flags):
        default = "" if flag.default in (None, "", []) else f" (default: {flag.default})"
        text = flag.help.partition(";\n")[0]  # What follows is absl's note on repeated flags.
        lines += [f"  --{flag.name}{default}", textwrap.indent(textwrap.fill(text, 90), " " * 6)]
    return "\n".join(lines)
