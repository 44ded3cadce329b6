"""The files of `save_onnx` in ONNX Runtime, against other ONNX files and our default export."""

import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import jax
import numpy as np
import onnxruntime
import tensorflow as tf
import tf2onnx
from huggingface_hub import hf_hub_download

import jax2tf
from benchmarks._contest import Contest
from benchmarks._loaded import input_name
from benchmarks._model import Model
from benchmarks.families import MODELS
from benchmarks.harness import Call, Row, compare

MINILM_AS_ONNX = "Xenova/all-MiniLM-L6-v2"

# A peer's file, and how to bind a session of it to the model's inputs.
type Peer = tuple[bytes, Callable[..., Call]]


def run() -> Iterator[Row]:
    yield from contest("minilm", "published ONNX file", published_minilm)
    yield from contest("mobilenet", "tf2onnx by hand", through_tf2onnx)


def contest(name: str, peer: str, prepare: Callable[[Model], Peer]) -> Iterator[Row]:
    model = MODELS[name]()
    exports, (content, bind) = Contest(name, model), prepare(model)
    with tempfile.TemporaryDirectory() as folder:
        report = jax2tf.save_onnx(
            Path(folder, "model.onnx"),
            model.fn,
            model.inputs,
            model.params,
            [model.example(model.batches[0])],
            polymorphic_shapes=model.shapes,
        )
        ours = session(report.path.read_bytes())
    theirs, saved = session(content), exports.save()
    yield Row(f"{name} in ONNX, file size", {"jax2tf": report.size, peer: len(content)}, "bytes")
    for batch in model.batches:
        inputs, expected = model.example(batch), exports.expected(batch)
        sides = {
            "jax2tf": partial(ours.run, None, dict(zip(report.inputs, inputs))),
            peer: bind(theirs, *inputs),
            "our SavedModel": saved.bind(inputs),
        }
        errors = [largest_error(sides[side](), expected) for side in ("jax2tf", peer)]
        note = "largest error {:.1e}, and the peer's {:.1e}".format(*errors)
        yield compare(f"{name} in ONNX Runtime, batch {batch}", sides, expected, note=note)


def largest_error(outputs: object, expected: object) -> float:
    pairs = zip(jax.tree.leaves(outputs), jax.tree.leaves(expected), strict=True)
    return max(np.abs(got - np.asarray(want)).max() for got, want in pairs)


def session(content: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    # Its threads would go on spinning through the next side's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(content, options)


def published_minilm(_: Model) -> Peer:
    return Path(hf_hub_download(MINILM_AS_ONNX, "onnx/model.onnx")).read_bytes(), embed


def embed(minilm: onnxruntime.InferenceSession, ids: np.ndarray, mask: np.ndarray) -> Call:
    feeds = {"input_ids": ids, "attention_mask": mask > 0, "token_type_ids": np.zeros_like(ids)}
    feeds = {name: array.astype(np.int64) for name, array in feeds.items()}

    def call() -> np.ndarray:
        total = np.einsum("btd,bt->bd", minilm.run(None, feeds)[0], np.float32(mask > 0))
        return total / np.linalg.norm(total, axis=-1, keepdims=True)

    return call


def through_tf2onnx(model: Model) -> Peer:
    converted = jax2tf.convert(
        partial(model.fn, model.params),
        polymorphic_shapes=[model.shapes],
        backend="tf",
        with_gradient=False,
    )
    spec = tf.TensorSpec.from_spec(model.inputs[0], input_name(0))
    proto, _ = tf2onnx.convert.from_function(tf.function(converted, autograph=False), [spec])
    bind = lambda network, images: partial(network.run, None, {input_name(0): images})
    return proto.SerializeToString(), bind
