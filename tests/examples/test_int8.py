"""What precision="int8" costs real models on real text."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from benchmarks import _language
from examples import gpt2, hub, minilm
from tests.support import cpp_loader

pytestmark = pytest.mark.slow


def test_minilm_keeps_its_embeddings(tmp_path):
    minilm.export(tmp_path, precision="int8")
    ids, mask = minilm.tokenize(_language.SENTENCES)
    want = jax.jit(minilm.minilm)(hub.weights(minilm.MODEL), ids, mask)["embedding"]
    got = cpp_loader.run(tmp_path, {"input_ids": ids, "attention_mask": mask})["embedding"]
    cosines = (got * want).sum(1)
    assert 0.99 < cosines.min() < 0.99999


def test_distilgpt2_keeps_its_perplexity_in_a_quarter_of_the_space(tmp_path):
    params, tokens = gpt2.weights(), _language.windows()
    inputs = [tf.TensorSpec(tokens.shape, tf.int32)]
    jax2tf.save(
        tmp_path, _language.surprise, inputs, params, examples=[(tokens,)], precision="int8"
    )
    stored = sum(file.stat().st_size for file in (tmp_path / "variables").iterdir())
    assert stored < 0.27 * sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    want = _language.perplexity(jax.jit(_language.surprise)(params, tokens)["loss"])
    for xla in (False, True):
        losses = cpp_loader.run(tmp_path, {"tokens": tokens}, xla=xla)["loss"]
        np.testing.assert_allclose(_language.perplexity(losses), want, rtol=0.03)
