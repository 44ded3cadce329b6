"""MiniLM with its tokenizer in the graph, against `tokenizers` and `jax.jit` in this process."""

import contextlib
import http.client
import json
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial

import jax
import numpy as np
from tokenizers import Padding, Truncation

from benchmarks import _language
from benchmarks._servers import server
from benchmarks.harness import Row, compare
from examples import hub, minilm
from examples.text import embed
from jax2tf.saved_models.runtime.session import SessionEngine

PEER = "tokenizers and jax.jit"
REQUESTS = {"one sentence": _language.SENTENCES[2:3], "8 sentences": _language.SENTENCES[:8]}


def run() -> Iterator[Row]:
    tokenizer, params = hub.tokenizer(minilm.MODEL), jax.device_put(hub.weights(minilm.MODEL))
    jitted = jax.jit(minilm.minilm)

    def in_jax(sentences: Sequence[str]) -> np.ndarray:
        limit = Truncation(minilm.MAX_LENGTH)
        rows = tokenizer.encode_batch(sentences, padding=Padding(), truncation=limit)
        ids = np.array([row.ids for row in rows], np.int32)
        mask = np.array([row.attention_mask for row in rows], np.int32)
        return np.asarray(jitted(params, ids, mask)["embedding"])

    with tempfile.TemporaryDirectory() as base, contextlib.ExitStack() as stack:
        engine = SessionEngine(embed.export(base, version=1).path)
        serve = ["jax2tf", "serve", f"--model_base_path={base}", "--port=0", "--rest_api_port"]
        connection = http.client.HTTPConnection("127.0.0.1", stack.enter_context(server(serve)))
        stack.callback(connection.close)

        def loaded(sentences: Sequence[str]) -> np.ndarray:
            array = np.array([sentence.encode() for sentence in sentences], object)
            return engine("serving_default", {"sentence": array})["embedding"]

        def over_rest(sentences: Sequence[str]) -> np.ndarray:
            body = json.dumps({"instances": sentences})
            connection.request("POST", "/v1/models/default:predict", body)
            return np.float32(json.load(connection.getresponse())["predictions"])

        for work, sentences in REQUESTS.items():
            sides = {"jax2tf": loaded, PEER: in_jax, "jax2tf over REST": over_rest}
            calls = {name: partial(side, sentences) for name, side in sides.items()}
            note = "jax.jit has compiled this very shape"
            yield compare(f"minilm from text, {work}", calls, in_jax(sentences), note=note)
