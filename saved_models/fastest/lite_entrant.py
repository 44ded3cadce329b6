"""LiteRT's part in the contest: the shapes that it enters, and the file for those that it wins."""

from collections.abc import Sequence
from pathlib import Path

from jax2tf._base.errors import ConversionError, first_line

from ..capture.traced_signature import TracedSignature
from ..formats.lite_form import LiteForm
from ..runtime.served import LiteShapes, ServedEngine
from ..store.engines import LITE_ENGINES, Choice, EngineName, shape_key
from ..store.records import Case
from ..verify.deadline import Deadline
from ..verify.reference import Passed, Reference
from ..verify.replay import check_lite, loaded
from .contest import Entry

# For each signature, the smallest ones. Each takes a conversion, and memory in each interpreter.
_MAX_SHAPES = 8


class LiteEntrant:
    """Converts each signature that LiteRT can be trusted with.

    Attributes:
      absent: why a signature has no TFLite form, by its name.
    """

    def __init__(
        self, functions: Sequence[TracedSignature], entries: Sequence[Entry], precision: str | None
    ) -> None:
        self._functions = {function.name: function for function in functions}
        self._outputs = {function.name: function.outputs for function in functions}
        self._entries, self._form = entries, LiteForm()
        self._entered: list[Choice] = []
        self._content = b""
        self.absent: dict[str, str] = {}
        written = {p.key for function in functions for p in function.traced.written}
        for function in functions:
            own = [entry for entry in entries if entry.signature == function.name]
            own.sort(key=lambda entry: sum(array.size for array in entry.request.values()))
            if not own:
                continue
            if function.is_stateful or any(p.key in written for p in function.traced.parameters):
                self.absent[function.name] = "it has state, which only TensorFlow keeps"
            elif precision:
                self.absent[function.name] = f'precision="{precision}" is for TensorFlow alone'
            else:
                self._enter(function, [entry.choice("LiteRT") for entry in own[:_MAX_SHAPES]])

    def _enter(self, function: TracedSignature, choices: list[Choice]) -> None:
        try:
            self._form.add(function, choices)
            content = self._form.convert([*self._entered, *choices])
            LiteShapes(content, choices, self._outputs)
        except Exception as error:  # the SavedModel is whole without this form
            self.absent[function.name] = _cause(error)
        else:
            self._entered, self._content = [*self._entered, *choices], content

    def engines(self) -> dict[EngineName, LiteShapes]:
        if not self._entered:
            return {}
        return {
            engine: LiteShapes(self._content, self._entered, self._outputs, threads)
            for engine, threads in zip(LITE_ENGINES, (1, 0))
        }

    def verified(
        self, won: Sequence[Choice], folder: Path, reference: Reference, stored: Sequence[Case]
    ) -> tuple[bytes, Passed] | None:
        """The file for the shapes in `won`, if it passes here and would pass `jax2tf verify`."""
        keys = {choice.key for choice in won}
        requests = [(f, r) for f in self._functions.values() for r in reference.requests(f)]
        requests += [(self._functions[e.signature], e.request) for e in self._entries]
        requests = [(f, r) for f, r in requests if shape_key(f.name, r) in keys]
        try:
            content = self._content if len(won) == len(self._entered) else self._form.convert(won)
            lite = LiteShapes(content, won, self._outputs)
            with loaded(folder) as session:
                passed = reference.on(requests, Deadline()).check(ServedEngine(session, lite))
                check_lite(lite, stored, session)
        except Exception as error:
            self.absent |= {choice.signature: _cause(error) for choice in won}
            return None
        return content, passed


def _cause(error: Exception) -> str:
    text = str(error)
    if isinstance(error, ConversionError) and "\n" in text:  # a heading, and what it lists
        return " ".join(" ".join(text.splitlines()[:2]).split())
    return first_line(error).removesuffix(".")
