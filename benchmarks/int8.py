"""precision="int8" on two real models, against upstream in float32, and its cost in accuracy."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import _language
from benchmarks._contest import UPSTREAM_SETTINGS, Contest
from benchmarks._loaded import Loaded
from benchmarks._model import Model, ids
from benchmarks.families import MODELS
from benchmarks.harness import Row
from examples import gpt2, minilm

TARGET = 2.5


def run(*names: str) -> Iterator[Row]:
    """Times the models that are named, or else both."""
    for name in names or CONTESTANTS:
        build, accuracy, upstream_settings = CONTESTANTS[name]
        contest = Contest(name, build(), upstream_settings)
        ours = contest.save(precision="int8")
        note = accuracy(contest.model, ours)
        if upstream_settings != UPSTREAM_SETTINGS:
            note += f"; upstream with {' and '.join(upstream_settings)} only"
        for batch in contest.model.batches:
            settings = {"tolerance": 0.1, "target": TARGET, "note": note}
            yield contest.race(ours, batch, 'precision="int8"', both_forms=True, **settings)


def distilgpt2() -> Model:
    return Model(
        _language.surprise, gpt2.weights(), [ids(_language.PROMPT + _language.STEPS)], (1, 8)
    )


def cosine(model: Model, ours: Loaded) -> str:
    length = model.inputs[0].shape[1]
    inputs = [
        np.pad(array, [(0, 0), (0, length - array.shape[1])])
        for array in minilm.tokenize(_language.SENTENCES)
    ]
    want = jax.jit(model.fn)(model.params, *inputs)["embedding"]
    cosines = (ours.bind(inputs)()["embedding"] * want).sum(1)
    return f"least cosine with float32 over {len(cosines)} sentences {cosines.min():.4f}"


def perplexity(model: Model, ours: Loaded) -> str:
    tokens = _language.windows()
    want = _language.perplexity(jax.jit(model.fn)(model.params, tokens)["loss"])
    got = _language.perplexity(ours.bind([tokens])()["loss"])
    return f"perplexity {got:.2f}, against {want:.2f} in float32"


class Contestant(NamedTuple):
    build: Callable[[], Model]
    accuracy: Callable[[Model, Loaded], str]
    upstream_settings: Sequence[str] = UPSTREAM_SETTINGS


CONTESTANTS = {
    "minilm": Contestant(MODELS["minilm"], cosine),
    # As constants, its weights take upstream minutes and 7 GB.
    "distilgpt2": Contestant(distilgpt2, perplexity, ("variables",)),
}
