"""The JSON of TF Serving's :classify and :regress calls."""

import reprlib
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis.input_pb2 import Input

from ..examples import Answer
from ..status import InvalidRequestError
from . import json_tensors

# The list that a feature becomes, by the one JSON type of its values.
_KINDS: dict[type, tuple[str, np.dtype]] = {
    float: ("float_list", np.dtype(np.float32)),
    int: ("int64_list", np.dtype(np.int64)),
    bool: ("int64_list", np.dtype(np.int64)),
    str: ("bytes_list", np.dtype(object)),
    dict: ("bytes_list", np.dtype(object)),
}


def parse(text: bytes) -> tuple[str, Input]:
    """The signature's name and the examples."""
    body = json_tensors.load(text)
    rows = body.get("examples") if isinstance(body, dict) else None
    if not isinstance(rows, list) or not rows:
        raise InvalidRequestError(
            "the body must be a JSON object whose 'examples' is a list of at least one object."
        )
    message = Input()
    examples = message.example_list.examples
    if "context" in body:
        _fill(message.example_list_with_context.context, body["context"], "'context'")
        examples = message.example_list_with_context.examples
    for index, row in enumerate(rows):
        _fill(examples.add(), row, f"example {index}")
    return json_tensors.signature_name(body), message


def encode(answer: Answer) -> bytes:
    results = json_tensors.from_array("scores", answer.scores)
    if answer.labels is not None:
        results = [list(zip(labels, scores)) for labels, scores in zip(answer.labels, results)]
    return json_tensors.dump({"results": results})


def _fill(example: tf.train.Example, features: Any, where: str) -> None:
    if not isinstance(features, dict):
        raise InvalidRequestError(
            f"{where} is {reprlib.repr(features)}, but must be an object of features."
        )
    for name, value in features.items():
        feature = example.features.feature[name]
        items = value if isinstance(value, list) else [value]
        if not items:
            continue
        kinds = {_KINDS.get(kind) for kind in set(map(type, items))}
        if len(kinds) > 1 or (kind := kinds.pop()) is None:
            raise InvalidRequestError(
                f"feature {name!r} of {where} is {reprlib.repr(value)}, but must hold only "
                "integers, only strings, or only floats, which are written as 1.0."
            )
        field, dtype = kind
        getattr(feature, field).value.extend(json_tensors.from_items(name, items, dtype).tolist())
