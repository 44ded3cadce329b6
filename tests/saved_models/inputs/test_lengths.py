"""The lengths that clients choose, of texts, features and ragged rows, behind `preprocess`."""

import jax
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.capture.traced_signature import TracedSignature
from jax2tf.saved_models.verify import examples
from tests.support.saving import reloaded

TEXT = tf.TensorSpec([None], tf.string)
RAGGED = tf.RaggedTensorSpec([None, None], tf.float32)
SPARSE = tf.SparseTensorSpec([None, 5], tf.float32)
LISTS = {key: tf.io.RaggedFeature(tf.float32) for key in "ab"}


def traced(fn, inputs, preprocess, **options):
    return TracedSignature("f", jax2tf.Signature(fn, inputs, preprocess=preprocess, **options))


def leading(function):
    """For each argument, the first one with the same leading size."""
    names = [str(aval.shape[0]) for aval in function.avals]
    return list(map(names.index, names))


def words(text, separator=None):
    rows = tf.strings.split(text, separator)
    return tf.strings.length(rows.values), rows.value_rowids(), rows.row_lengths()


def tags(text):
    return words(text, ",")


def words_and_a_number(text, number):
    return *words(text), tf.strings.to_number(number)


def values(*tensors):
    return tuple(tensor.values for tensor in tensors)


def features(records):
    return values(*tf.io.parse_example(records, LISTS).values())


def test_a_text_may_have_any_number_of_words(tmp_path):
    def letters(lengths, row_ids, counts):
        return jax.ops.segment_sum(lengths, row_ids, counts.shape[0])

    model = reloaded(tmp_path, letters, [TEXT], preprocess=words, backend="tf")
    assert model(["a bb c", "", "d"]).numpy().tolist() == [4, 0, 1]


@pytest.mark.parametrize(
    "inputs, preprocess, groups",
    [
        ([TEXT], tags, [0, 0, 2]),
        ([TEXT, TEXT], words_and_a_number, [0, 0, 2, 2]),
        ([RAGGED, RAGGED], values, [0, 1]),
        ([SPARSE, SPARSE], values, [0, 1]),
        ([TEXT], features, [0, 1]),
    ],
)
def test_sizes_are_not_one_only_because_made_up_inputs_agree(inputs, preprocess, groups):
    assert leading(traced(lambda *args: args, inputs, preprocess)) == groups


@pytest.mark.parametrize(
    "fn, groups",
    [
        (lambda a, b, c: (a * b, c), [0, 0, 2]),
        (lambda a, b, c: (a, b * c), [0, 1, 1]),
        (jax.vmap(lambda a, b, c: a + b + c), [0, 0, 0]),
    ],
)
def test_they_are_one_where_the_function_needs_that(fn, groups):
    assert leading(traced(fn, [RAGGED] * 3, values)) == groups


def padded_words(*texts):
    return tuple(tf.strings.length(tf.strings.split(text)).to_tensor() for text in texts)


def padded_bytes(text):
    return tf.strings.unicode_decode(text, "UTF-8").to_tensor()


def padded_rows(rows):
    return rows.to_tensor()


def padded_feature(records):
    return tf.io.parse_example(records, LISTS)["a"].to_tensor()


RECORD = tf.train.Example(features={"feature": {"a": {"float_list": {"value": [31337] * 9}}}})


@pytest.mark.parametrize(
    "inputs, preprocess, example",
    [
        ([TEXT] * 2, padded_words, (["is it a secret", "no"], ["a secret it is, yes indeed", ""])),
        ([TEXT], padded_bytes, (["a secret"],)),
        ([RAGGED], padded_rows, ([[], [31337] * 7, [31337]],)),
        ([TEXT], padded_feature, ([RECORD.SerializeToString()],)),
    ],
)
def test_stand_ins_give_the_function_the_shapes_that_the_examples_do(inputs, preprocess, example):
    function = traced(lambda *args: args, inputs, preprocess, examples=[example])
    (request,) = function.examples
    stand_ins = examples.stand_ins(function, [request])
    shapes = function.preprocess.result_shapes([request, *stand_ins])
    assert shapes == [shapes[0]] * 3
    for array in (array for stand_in in stand_ins for array in stand_in.values()):
        stored = b"".join(array.flat) if array.dtype.hasobject else array.tobytes()
        assert b"secret" not in stored and np.float32(31337).tobytes() not in stored


def test_xla_serves_the_lengths_of_private_examples(tmp_path):
    def settle(lengths):
        return jax.lax.fori_loop(0, 500, lambda _, x: x + 0.01 * jax.numpy.sin(x), lengths * 1.0)

    example = ["one two three four five", "six"]
    report = jax2tf.save(tmp_path, settle, [TEXT], preprocess=padded_words, examples=[(example,)])
    shapes = report.signatures["serving_default"].xla_form.shapes
    assert sorted(tuple(shape.values()) for shape in shapes) == [(1, 5), (2, 5)]
