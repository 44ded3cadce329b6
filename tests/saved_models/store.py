"""Writes the tiny models of the present format version that later releases must still read."""

from pathlib import Path

import jax
import numpy as np
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.store.metadata import FORMAT_VERSION

if __name__ == "__main__":
    folder = Path(__file__).with_name("stored") / f"format_{FORMAT_VERSION}"
    folder.mkdir(parents=True)  # a released format's models are never written again
    for backend in ("tf", "xla"):
        jax2tf.save(
            folder / backend,
            lambda params, x: x @ params["kernel"],
            [tf.TensorSpec([None, 2])],
            {"kernel": np.float32([[1, 2], [3, 4]])},
            backend=backend,
        )
    jax2tf.save(
        folder / "auto",
        lambda params, x: jax.lax.fori_loop(0, 100, lambda _, x: x + params["step"], x),
        [tf.TensorSpec([1, 2], tf.int32)],
        {"step": np.int32([1, 2])},
    )
