"""Uncased BERT's tokenizer in TensorFlow ops, made from a Hugging Face tokenizer.json."""

import re
from typing import Any

import tensorflow as tf
import tensorflow_text as text

# In RE2's syntax.
SPACE = r"[\t\n\r\p{Z}]"
DROPPED = r"[\p{C}\x{FFFD}]"
PUNCTUATION = r"[\p{P}[:punct:]]"
CJK = (
    r"[\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}\x{20000}-\x{2A6DF}\x{2A700}-\x{2B81F}"
    r"\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}]"
)


class WordPieces:
    def __init__(self, settings: dict[str, Any], max_length: int) -> None:
        model = settings["model"]
        self._ids, self._unknown = model["vocab"], model["unk_token"]
        self._max_length, self._longest_word = max_length, model["max_input_chars_per_word"]
        self._special = "|".join(re.escape(token["content"]) for token in settings["added_tokens"])
        self._pieces = text.FastWordpieceTokenizer(
            sorted(self._ids, key=self._ids.get),
            max_bytes_per_word=4 * self._longest_word,
            token_out_type=tf.int32,
            unknown_token=self._unknown,
            no_pretokenization=True,
        )

    def encode(self, sentences: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Token ids and attention mask, padded to the longest sentence."""
        pieces = self._pieces.tokenize(self._words(sentences)).merge_dims(1, 2)
        counts = tf.minimum(pieces.row_lengths(), self._max_length - 2)
        ids = pieces.to_tensor(self._ids["[PAD]"], shape=[None, self._max_length - 2])
        ids = ids[:, : tf.reduce_max(counts)]
        ids = tf.pad(ids, [[0, 0], [1, 1]], constant_values=self._ids["[PAD]"])
        columns, last = tf.range(tf.shape(ids, tf.int64)[1]), counts[:, None] + 1
        ids = tf.where(columns == 0, self._ids["[CLS]"], ids)
        return tf.where(columns == last, self._ids["[SEP]"], ids), tf.cast(
            columns <= last, tf.int32
        )

    def _words(self, sentences: tf.Tensor) -> tf.RaggedTensor:
        sentences = tf.strings.unicode_transcode(sentences, "UTF-8", "UTF-8")  # mends broken bytes
        sentences = tf.strings.regex_replace(sentences, r"\x00", "\x01")  # a split ends at a zero
        parts = text.regex_split(sentences, self._special, self._special)
        is_special = tf.strings.regex_full_match(parts.values, self._special)
        spaced = tf.where(is_special, parts.values, _normalized(parts.values))
        lines = tf.strings.unsorted_segment_join(spaced, parts.value_rowids(), parts.nrows(), " ")
        too_long = f"[^ ]{{{self._longest_word + 1},}}"
        return tf.strings.split(tf.strings.regex_replace(lines, too_long, self._unknown))


def _normalized(strings: tf.Tensor) -> tf.Tensor:
    """In lower case, without accents, and with spaces around punctuation and CJK characters."""
    replace = tf.strings.regex_replace
    strings = replace(replace(strings, SPACE, " "), DROPPED, "")
    strings = replace(text.normalize_utf8(replace(strings, CJK, r" \0 "), "NFD"), r"\p{Mn}", "")
    # TensorFlow would give a capital sigma its other lower case at the end of a word.
    strings = tf.strings.lower(replace(strings, "\u03a3", "\u03c3"), "utf-8")
    return replace(strings, PUNCTUATION, r" \0 ")
