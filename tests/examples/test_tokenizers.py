"""The tokenizers that run in a graph, against the `tokenizers` library."""

import random

import numpy as np
import pytest
import tensorflow as tf

from examples import gpt2, hub, minilm
from examples.text.byte_pairs import BytePairs
from examples.text.word_pieces import WordPieces

pytestmark = pytest.mark.slow  # They download their vocabularies.

STRINGS = [tf.TensorSpec([None], tf.string)]
BITS = [
    *"ab AZ  \n\t\r'.,!#1é中文😀Σİßǅ한ｶ",
    *"\u00a0\u3000\u200d\u0301\x00\x85\x0b\x1c\ufffd\u2028",
    *("'s", "'ll", "'S", "[MASK]", "[mask]", "<|endoftext|>", "aaaa", "hello", "x" * 50),
]
_CHANCE = random.Random(0)
BATCHES = {
    "empty": [""],
    "blank": [" ", "", "\n"],
    "prose": [
        "Crème brûlée, naïve São Paulo; ΟΔΟΣ Straße",
        "東京タワーは333メートル。서울 北京",
        "👩‍🔬 did it!!! 🇨🇭 (really?) — $3.50 + 10%...",
        "They'll say I'm sure it's O'Neil's, WE'VE won't",
        "  two   spaces\t\ttabs\n\nlines \n end  ",
        "",
    ],
    "long": ["word " * 600, "é" * 100, "é" * 101],
    "random": ["".join(_CHANCE.choices(BITS, k=_CHANCE.randrange(10))) for _ in range(2000)],
}


@pytest.fixture(scope="module")
def pairs():
    return BytePairs(hub.tokenizer_settings(gpt2.MODEL))


def test_word_pieces():
    pieces = WordPieces(hub.tokenizer_settings(minilm.MODEL), minilm.MAX_LENGTH)
    encode = tf.function(pieces.encode, STRINGS)
    for name, sentences in BATCHES.items():
        np.testing.assert_array_equal(encode(sentences), minilm.tokenize(sentences), name)
    np.testing.assert_array_equal(encode([b"a\xffb"]), minilm.tokenize(["a\ufffdb"]))


def test_byte_pairs(pairs):
    encode, original = tf.function(pairs.encode, STRINGS), hub.tokenizer(gpt2.MODEL)
    for sentences in BATCHES.values():
        assert encode(sentences).to_list() == [original.encode(s).ids for s in sentences]
    assert encode([b"a\xffb"]).to_list() == [original.encode("a\ufffdb").ids]


def test_decoding_mends_broken_characters(pairs):
    ids = np.random.default_rng(0).integers(0, 300, (500, 6))  # The first 256 are single bytes.
    original = hub.tokenizer(gpt2.MODEL)
    texts = [text.decode() for text in pairs.decode(ids).numpy()]
    assert texts == [original.decode(row) for row in ids.tolist()]
