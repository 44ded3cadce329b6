"""GPT-2's tokenizer in TensorFlow ops, made from a Hugging Face tokenizer.json."""

import re
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_text as text

END = "<|endoftext|>"
SPACE = r"\t-\r\x{85}\p{Z}"
# GPT-2's pattern looks ahead, to cut the last character off a run of spaces. RE2 cannot, so the
# second of these makes that cut. Each cuts before and after its matches.
SPLITS = (
    re.escape(END),
    rf"[{SPACE}]?[^{SPACE}]+",
    rf"{re.escape(END)}|'s|'t|'re|'ve|'m|'ll|'d| ?\pL+| ?\pN+| ?[^{SPACE}\pL\pN]+",
)
END_BYTE = b"\xff"  # No UTF-8 text has it, so it can stand for END.
NO_MERGE = 2**30


class BytePairs:
    def __init__(self, settings: dict[str, Any]) -> None:
        vocabulary, byte_of = settings["model"]["vocab"], _bytes_by_letter()
        ids = {bytes(map(byte_of.get, token)): index for token, index in vocabulary.items()}
        self.end = vocabulary[END]
        self._size = len(ids)
        self._texts = [b"" if ids[x] == self.end else x for x in sorted(ids, key=ids.get)]
        self._byte_ids = np.array([ids[bytes([byte])] for byte in range(256)])
        self._byte_ids[ord(END_BYTE)] = self.end
        merges = [m.split(" ") if isinstance(m, str) else m for m in settings["model"]["merges"]]
        self._merged_ids = np.array([vocabulary[left + right] for left, right in merges])
        pairs = np.array([vocabulary[a] * self._size + vocabulary[b] for a, b in merges])
        self._ranks = tf.lookup.StaticHashTable(
            tf.lookup.KeyValueTensorInitializer(pairs, np.arange(len(pairs))), NO_MERGE
        )

    def encode(self, strings: tf.Tensor) -> tf.RaggedTensor:
        """The token ids of each string in a vector."""
        strings = _mended(strings)
        # A split would end at a zero byte. Only the lengths of the words are used.
        words = tf.strings.regex_replace(strings, r"\x00", "\x01")
        words = text.regex_split(words, SPLITS[0], SPLITS[0])
        for pattern in SPLITS[1:]:
            words = text.regex_split(words, pattern, pattern).merge_dims(1, 2)
        lengths = tf.where(words.values == END, len(END_BYTE), tf.strings.length(words.values))
        spelled = tf.strings.regex_replace(strings, re.escape(END), END_BYTE)
        all_bytes = tf.io.decode_raw(tf.strings.reduce_join(spelled), tf.uint8)
        ids, owners = self._merge(
            tf.gather(self._byte_ids, tf.cast(all_bytes, tf.int32)),
            tf.repeat(tf.range(tf.size(lengths)), lengths),
        )
        rows = tf.gather(words.value_rowids(), owners)
        ids = tf.cast(ids, tf.int32)
        return tf.RaggedTensor.from_value_rowids(ids, rows, words.nrows(), validate=False)

    def decode(self, ids: tf.Tensor) -> tf.Tensor:
        """The text of each row of ids. A character that the ids leave unfinished is replaced."""
        return _mended(tf.strings.reduce_join(tf.gather(self._texts, ids), axis=1))

    def _merge(self, ids: tf.Tensor, owners: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Each step joins every word's first pair of lowest rank. `owners` numbers the words."""

        def step(ids: tf.Tensor, owners: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, ...]:
            ranks = self._ranks.lookup(ids * self._size + tf.roll(ids, -1, 0))
            ranks = tf.where(owners == tf.concat([owners[1:], [-1]], 0), ranks, NO_MERGE)
            count = tf.size(ids, tf.int64)
            order = ranks * count + tf.range(count)
            joins = (order == tf.gather(tf.math.segment_min(order, owners), owners)) & (
                ranks < NO_MERGE
            )
            ids = tf.where(joins, tf.gather(self._merged_ids, tf.where(joins, ranks, 0)), ids)
            kept = tf.where(~tf.roll(joins, 1, 0))[:, 0]
            return tf.gather(ids, kept), tf.gather(owners, kept), tf.reduce_any(joins)

        vector, scalar = tf.TensorShape([None]), tf.TensorShape([])
        start = (ids, owners, tf.size(ids) > 0)
        return tf.while_loop(lambda *state: state[2], step, start, (vector, vector, scalar))[:2]


def _mended(strings: tf.Tensor) -> tf.Tensor:
    return tf.strings.unicode_transcode(strings, "UTF-8", "UTF-8")


def _bytes_by_letter() -> dict[str, int]:
    """The vocabulary spells a byte that is not printable with a letter from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
