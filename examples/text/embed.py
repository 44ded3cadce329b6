"""all-MiniLM-L6-v2: sentences in, embeddings out. `python -m examples.text.embed DIR`"""

import sys
from pathlib import Path
from typing import Any

import tensorflow as tf

import jax2tf
from examples import hub, minilm
from examples.text.word_pieces import WordPieces


def export(path: str | Path, **options: Any) -> Any:
    """Saves the model with its tokenizer; `options` go to `jax2tf.save`."""
    tokenizer = WordPieces(hub.tokenizer_settings(minilm.MODEL), minilm.MAX_LENGTH)
    return jax2tf.save(
        path,
        minilm.minilm,
        [tf.TensorSpec([None], tf.string, name="sentence")],
        params=hub.weights(minilm.MODEL),
        preprocess=tokenizer.encode,
        polymorphic_shapes=minilm.SHAPES,
        polymorphic_constraints=minilm.CONSTRAINTS,
        examples=[(["Train in JAX.", "Ship it in TensorFlow."],)],
        independent_rows=True,  # The mask hides the padding.
        **options,
    )


if __name__ == "__main__":
    print(export(sys.argv[1], version="next"))
