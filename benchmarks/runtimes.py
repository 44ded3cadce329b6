"""Models outside TensorFlow: a TFLite file in LiteRT, and a compiled one in IREE."""

import dataclasses
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import iree.runtime
import jax
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import jax2tf
from benchmarks import _exporters
from benchmarks._contest import jitted
from benchmarks._model import Model
from benchmarks.families import MODELS
from benchmarks.harness import Call, Row, compare, surviving
from examples import imagenet


def run() -> Iterator[Row]:
    model = MODELS["mobilenet"]()
    photos = [imagenet.photo(name) for name in ("coffee.png", "chelsea.png", "rocket.jpg")]
    images = imagenet.decode(tf.constant(photos)).numpy()
    image = images[:1]
    expected = jax.jit(model.fn)(model.params, image)
    with tempfile.TemporaryDirectory() as folder:
        upstream = []
        for shape in (image.shape, model.inputs[0].shape):
            with surviving("mobilenet in LiteRT, upstream"):
                upstream.append(in_litert(upstream_tflite(model, shape, Path(folder)), image))
        save = lambda method, inputs, **options: method(
            Path(folder, "model"), model.fn, inputs, model.params, **options
        )
        content = save(jax2tf.save_tflite, model.inputs, examples=[images]).path.read_bytes()
        in_lite = {"jax2tf": in_litert(content, image), "upstream": upstream}
        yield compare("mobilenet in LiteRT, batch 1", in_lite, expected)
        content = save(jax2tf.save_iree, [image], cpu="host").path.read_bytes()
    main = iree.runtime.load_vm_flatbuffer(content, driver="local-task").main
    sides = {
        "jax2tf": lambda: main(image).to_host(),
        "jax.jit": jitted(model.fn, model.params, [image]),
    }
    yield compare("mobilenet in IREE, batch 1", sides, expected, note="upstream has no such export")


def upstream_tflite(model: Model, shape: Any, folder: Path) -> bytes:
    shapes = model.shapes if shape[0] is None else None
    sized = dataclasses.replace(model, inputs=[tf.TensorSpec(shape)], shapes=shapes)
    path = _exporters.with_upstream(sized, folder / "upstream", variables=False)
    return tf.lite.TFLiteConverter.from_saved_model(str(path)).convert()


def in_litert(content: bytes, image: np.ndarray) -> Call:
    run = Interpreter(model_content=content, num_threads=os.cpu_count()).get_signature_runner()
    (name,) = run.get_input_details()
    return partial(run, **{name: image})
