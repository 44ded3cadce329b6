"""Writes a model with every form, times them, and keeps for each shape the one that wins."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from jax2tf._base.errors import ConversionError, VerificationError

from ..capture.traced_signature import TracedSignature
from ..formats.saved_model.settings import SaveSettings
from ..formats.saved_model.writer import Written
from ..formats.saved_model.xla_shapes import Shape
from ..progress import begin_stage
from ..store.engines import LITE_FILE, Choice, lite_digest
from ..verify import examples
from ..verify.checks import Checked
from ..verify.reference import Reference
from .contest import Entry, run_contest, without_lite
from .lite_entrant import LiteEntrant


class Decision(NamedTuple):
    """Why a model has its forms, as its metadata records it."""

    reason: str
    choices: Sequence[Choice] = ()
    lite_digest: str | None = None


def write_fastest(
    folder: Path,
    functions: Sequence[TracedSignature],
    reference: Reference,
    settings: SaveSettings,
    write: Callable[[SaveSettings], tuple[Written, Checked]],
) -> Decision:
    """Leaves the winners in `folder`, where `write` puts a new, verified SavedModel each time."""
    entries = [
        Entry(function.name, sizes, request)
        for function in functions
        for sizes, request in examples.declared(
            function, reference.requests(function), settings.batch_buckets
        )
    ]
    try:
        written, checked = write(_xla_serves(settings, entries, entries))
    except (ConversionError, VerificationError) as error:
        try:
            written, checked = write(dataclasses.replace(settings, backend="xla"))
        except ConversionError, VerificationError:
            raise error from None

    begin_stage("Timing the engines")
    lite = LiteEntrant(functions, entries, settings.precision)
    choices = run_contest(folder, written, entries, lite.engines())
    others = list(map(without_lite, entries, choices))
    if any(choice.engine == "plain ops" for choice in others):
        kept = [entry for entry, choice in zip(entries, others) if choice.engine != "plain ops"]
        written, checked = write(_xla_serves(settings, entries, kept))

    digest = None
    won = [choice for choice in choices if choice.is_lite]
    if won and (verified := lite.verified(won, folder, reference, checked.stored)):
        content, passed = verified
        (folder / LITE_FILE).parent.mkdir(exist_ok=True)
        (folder / LITE_FILE).write_bytes(content)
        digest = lite_digest(folder, content)
        errors = checked.largest_errors
        for case, largest in zip(passed.cases, passed.errors):
            if (known := errors[case.signature]) is not None:
                errors[case.signature] = max(known, largest)
    else:
        choices = others
    return Decision(_reason(functions, choices, lite.absent), choices, digest)


def _xla_serves(
    settings: SaveSettings, entries: Sequence[Entry], served: Sequence[Entry]
) -> SaveSettings:
    shapes: dict[str, list[Shape]] = {entry.signature: [] for entry in entries}
    for entry in served:
        shapes[entry.signature].append(entry.sizes)
    return dataclasses.replace(settings, xla_shapes=shapes)


def _reason(
    functions: Sequence[TracedSignature], choices: Sequence[Choice], absent: Mapping[str, str]
) -> str:
    parts = ['backend="fastest" timed each declared shape on the machine that saved it']
    for name in (function.name for function in functions):
        own = [choice for choice in choices if choice.signature == name]
        if not own:
            parts.append(f"'{name}' declares no shape, so pass examples to have it timed")
        elif name in absent:
            parts.append(f"LiteRT does not serve '{name}', since {absent[name]}")
        elif not any("LiteRT" in choice.milliseconds for choice in own):
            parts.append(
                f"LiteRT does not serve '{name}', since on the examples it fails, or a value is "
                "infinite, NaN or very large"
            )
    return "; ".join(parts)
