"""Reads the values of `--input`, such as `image=float32[batch,224,224,3]`."""

import re
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from . import references
from .errors import UsageError

_SPEC = re.compile(r"(?:([^=]+)=)?(\w+)[\[(](.*)[\])]")
_NUMBER = re.compile(r"[0-9]{1,18}")
_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
_UNNAMED = ("None", "?", "-1")
_MAX_LENGTH = 500


def parse(texts: Sequence[str]) -> tuple[list[Any], list[str | None]]:
    """Each argument's spec, and its polymorphic shape if one of its sizes has a name."""
    specs: list[Any] = []
    shapes: list[str | None] = []
    for index, text in enumerate(texts):
        if ":" in text:
            specs.append(references.resolve(text))
            shapes.append(None)
            continue
        name, dtype, sizes = _split(text)
        specs.append(tf.TensorSpec([int(s) if s.isdigit() else None for s in sizes], dtype, name))
        symbols = ", ".join(_symbol(size, index, axis) for axis, size in enumerate(sizes))
        has_names = any(size.isidentifier() and size not in _UNNAMED for size in sizes)
        shapes.append(symbols if has_names else None)
    return specs, shapes


def _split(text: str) -> tuple[str | None, tf.DType, list[str]]:
    if len(text) > _MAX_LENGTH:
        raise UsageError(f"an --input is over {_MAX_LENGTH} characters long.")
    match = _SPEC.fullmatch(re.sub(r" ?([][()=,]) ?", r"\1", " ".join(text.split())))
    if not match:
        raise UsageError(f"--input={text!r} should look like 'image=float32[batch,224,224,3]'.")
    name, dtype, listed = match.groups()
    sizes = listed.removesuffix(",").split(",") if listed else []
    for size in sizes:
        if not (_NUMBER.fullmatch(size) or _NAME.fullmatch(size) or size in _UNNAMED):
            raise UsageError(f"--input={text!r}: the size {size!r} is not a number, name or None.")
    try:
        return name, tf.as_dtype(dtype), sizes
    except TypeError:
        raise UsageError(f"--input={text!r}: {dtype!r} is not a dtype such as float32.") from None


def _symbol(size: str, argument: int, axis: int) -> str:
    """As in `save`, a leading None is the shared batch size, and any other stands alone."""
    if size not in _UNNAMED:
        return size
    return f"size_{argument}_{axis}" if axis else "batch"
