"""Raising, in TensorFlow, the failure that a program has returned as a value."""

import dataclasses
import re
from collections.abc import Sequence

import tensorflow as tf

from jax2tf._base.dtypes import assertion
from jax2tf._base.errors import ConversionError
from jax2tf._base.types import Tensors

from .messages import Field, Message


@dataclasses.dataclass(frozen=True)
class Checks:
    """A program's checks. Unless there are none, its last results are a code and `slots` values.

    The code is 0 if all have passed, and else it numbers the message of the first that failed.
    """

    messages: tuple[Message, ...] = ()
    lines: tuple[str, ...] = ()  # where each message comes from
    slots: int = 0

    def __bool__(self) -> bool:
        return bool(self.messages)

    def split[T](self, results: Sequence[T]) -> tuple[list[T], list[T]]:
        """The function's own results, and the code with the values that follow it."""
        count = len(results) - (1 + self.slots if self else 0)
        return list(results[:count]), list(results[count:])

    def asserted(self, results: Sequence[tf.Tensor]) -> Tensors:
        """The function's own results, which exist only if no check has failed."""
        if not self:
            return list(results)
        own, (code, *values) = self.split(results)

        def fail() -> tf.Tensor:
            with tf.control_dependencies([_raise(self.message(code, values))]):
                return tf.identity(code)

        if tf.executing_eagerly():
            if code.numpy():
                fail()
            return own
        passed = tf.cond(tf.equal(code, 0), lambda: code, fail)
        with tf.control_dependencies([tf.identity(passed)]):
            return list(map(tf.identity, own))

    def message(self, code: tf.Tensor, values: Sequence[tf.Tensor]) -> tf.Tensor:
        # XLA would drop the assertion in silence. It refuses these ops, and shows their name.
        with tf.name_scope("checks_rule_out_jit_compile"):
            texts = [_text(message, values) for message in self.messages]
            return tf.gather(tf.convert_to_tensor(texts), code - 1)

    def refuse(self, destination: str, remedy: str) -> None:
        """For a destination that has no way to fail."""
        if self:
            raise ConversionError(
                f"the check at {self.lines[0]} raises an error at run time, which {destination} "
                f"cannot do. {remedy}, or take the check out. For Equinox and its solvers, set "
                "EQX_ON_ERROR=nan before starting Python, to get NaN in place of an error."
            )


def _raise(message: tf.Tensor) -> tf.Operation:
    """An assertion would put a backslash before each quote, backslash and line break.

    So such a message goes first to an op that fails on any text, and repeats that text as it is.
    """
    is_garbled = tf.strings.regex_full_match(message, r"""(?s).*['"\\\x00-\x1f].*""")
    text = tf.where(is_garbled, tf.strings.join(["assertion failed: [", message, "]"]), "0")
    return assertion(tf.strings.to_number(text) > 0, message)  # Grappler drops a mere dependency


def _text(message: Message, values: Sequence[tf.Tensor]) -> str | tf.Tensor:
    parts = [x if isinstance(x, str) else _formatted(x, values) for x in message]
    return parts[0] if len(parts) == 1 else tf.strings.join(parts)


def _formatted(field: Field, values: Sequence[tf.Tensor]) -> tf.Tensor:
    value = values[field.slot][field.path] if field.path else values[field.slot]
    style = re.search(r"(?:\.(\d+))?([fe%])$", field.spec)
    if style and value.shape.rank == 0 and not value.dtype.is_complex:
        number, digits = tf.cast(value, tf.float64), int(style[1] or 6)
        if style[2] == "%":
            return tf.strings.as_string(100 * number, digits) + "%"
        return tf.strings.as_string(number, digits, scientific=style[2] == "e")
    if value.dtype == tf.bool:
        words = tf.strings.format("{}", [tf.where(value, "True", "False")])
        return tf.strings.regex_replace(tf.strings.regex_replace(words, '"', ""), r"\s+", " ")
    return tf.strings.regex_replace(tf.strings.format("{}", [value]), r"\s+", " ")
