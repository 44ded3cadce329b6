"""An outside yardstick: the same networks in ONNX Runtime, against our default export."""

import os
from collections.abc import Callable, Iterator
from functools import partial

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


def run() -> Iterator[Row]:
    for name, prepare in (("minilm", published_minilm), ("mobilenet", through_tf2onnx)):
        model = MODELS[name]()
        contest, bind = Contest(name, model), prepare(model)
        ours = contest.save()
        for batch in model.batches:
            inputs = model.example(batch)
            sides = {"jax2tf": ours.bind(inputs), "ONNX Runtime": bind(*inputs)}
            yield compare(f"{name}, batch {batch}", sides, contest.expected(batch))


def session(model: str | bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    # Its threads would go on spinning through our side's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(model, options)


def published_minilm(_: Model) -> Callable[..., Call]:
    return partial(embed, session(hf_hub_download(MINILM_AS_ONNX, "onnx/model.onnx")))


def embed(minilm: onnxruntime.InferenceSession, ids: np.ndarray, mask: np.ndarray) -> Call:
    feeds = {"input_ids": ids, "attention_mask": mask > 0, "token_type_ids": np.zeros_like(ids)}
    feeds = {name: array.astype(np.int64) for name, array in feeds.items()}

    def call() -> np.ndarray:
        total = np.einsum("btd,bt->bd", minilm.run(None, feeds)[0], np.float32(mask > 0))
        return total / np.linalg.norm(total, axis=-1, keepdims=True)

    return call


def through_tf2onnx(model: Model) -> Callable[..., Call]:
    converted = jax2tf.convert(
        partial(model.fn, model.params),
        polymorphic_shapes=[model.shapes],
        backend="tf",
        with_gradient=False,
    )
    spec = tf.TensorSpec.from_spec(model.inputs[0], input_name(0))
    proto, _ = tf2onnx.convert.from_function(tf.function(converted, autograph=False), [spec])
    network = session(proto.SerializeToString())
    return lambda images: partial(network.run, None, {input_name(0): images})
