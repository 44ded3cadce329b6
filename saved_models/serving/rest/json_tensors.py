"""Tensors in the JSON of TF Serving's REST API, in its row and columnar forms."""

import base64
import codecs
import itertools
import json
import math
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jiter
import numpy as np
import orjson
from grpc import StatusCode

from jax2tf._base.types import NamedArrays

from ...store.tensors import REST_DTYPES, REST_INTEGERS, Tensor
from ..status import InvalidRequestError, RequestError

_MAX_RANK = 32
# The dtypes that REST carries, and the JSON values that each accepts. Strings have dtype object.
_JSON_TYPES: dict[np.dtype, set[type]] = {
    np.dtype(np.float32): {float, int},
    np.dtype(np.float64): {float, int},
    np.dtype(bool): {bool},
    np.dtype(object): {str, dict},
    **{np.dtype(dtype): {int} for dtype in REST_INTEGERS},
}


class Body(NamedTuple):
    """A predict request, before its values are given the model's dtypes."""

    signature_name: str
    in_rows: bool
    values: Any


def load(text: bytes) -> Any:
    try:
        return jiter.from_json(text.removeprefix(codecs.BOM_UTF8), catch_duplicate_keys=True)
    except ValueError as error:
        raise InvalidRequestError(
            f"JSON Parse error: {error}. The body must be UTF-8 JSON, at most 200 levels deep."
        ) from None


def dump(reply: Mapping[str, Any]) -> bytes:
    return orjson.dumps(reply, default=np.ndarray.tolist, option=orjson.OPT_SERIALIZE_NUMPY)


def signature_name(body: Mapping[str, Any]) -> str:
    name = body.get("signature_name", "")
    if not isinstance(name, str):
        raise InvalidRequestError("'signature_name' must be a string.")
    return name


def parse(text: bytes) -> Body:
    body = load(text)
    if not isinstance(body, dict) or ("instances" in body) == ("inputs" in body):
        raise InvalidRequestError(
            "the body must be a JSON object with exactly one of 'instances' and 'inputs'."
        )
    in_rows = "instances" in body
    return Body(signature_name(body), in_rows, body["instances" if in_rows else "inputs"])


def decode(body: Body, dtypes: Mapping[str, np.dtype]) -> NamedArrays:
    """The request's value for each input in `dtypes`."""
    read = _from_rows if body.in_rows else _from_columns
    columns = read(body.values, dtypes)
    return {name: _to_array(name, columns[name], dtype) for name, dtype in dtypes.items()}


def encode(outputs: NamedArrays, in_rows: bool) -> bytes:
    """The reply, in the form that the request had. `is_sure_to_encode` has seen their types."""
    if in_rows:
        _check_rows({name: array.shape for name, array in outputs.items()})
    reply: Any = {name: from_array(name, array) for name, array in outputs.items()}
    if len(reply) == 1:
        (reply,) = reply.values()
    elif in_rows:
        reply = [dict(zip(reply, row)) for row in zip(*reply.values())]
    return dump({"predictions" if in_rows else "outputs": reply})


def is_sure_to_encode(outputs: Mapping[str, Tensor], in_rows: bool) -> bool:
    """Whether `encode` takes any outputs of these types. Raises if it takes none."""
    for name, tensor in outputs.items():
        if tensor.dtype not in REST_DTYPES:
            raise InvalidRequestError(
                f"output {name!r} is {tensor.dtype}, which only gRPC can carry."
            )
    if in_rows:
        shapes = {name: x.shape for name, x in outputs.items() if x.shape is not None}
        _check_rows(shapes)
        if len(outputs) > 1 or not shapes:
            return False
    return all(x.dtype != "string" or name.endswith("_bytes") for name, x in outputs.items())


def _check_rows(shapes: Mapping[str, tuple[int | None, ...]]) -> None:
    sizes = {shape[:1] for shape in shapes.values()} - {(None,)}
    if len(sizes) > 1 or () in sizes:
        raise InvalidRequestError(
            f"the outputs have shapes {shapes}, so they have no rows in common. "
            "Send 'inputs' in place of 'instances'."
        )


def _from_rows(rows: object, names: Mapping[str, np.dtype]) -> dict[str, Any]:
    if not isinstance(rows, list) or not rows:
        raise InvalidRequestError("'instances' must be a list of at least one item.")
    if len(names) == 1 and not _has_names(rows[0]):
        return dict.fromkeys(names, rows)
    for index, row in enumerate(rows):
        if not isinstance(row, dict) or row.keys() != names.keys():
            raise InvalidRequestError(
                f"instance {index} is {reprlib.repr(row)}, but must be an object with exactly "
                f"the keys {sorted(names)}."
            )
    return {name: [row[name] for row in rows] for name in names}


def _from_columns(columns: Any, names: Mapping[str, np.dtype]) -> dict[str, Any]:
    if not _has_names(columns):
        if len(names) != 1:
            raise InvalidRequestError(f"'inputs' must be an object with the keys {sorted(names)}.")
        return dict.fromkeys(names, columns)
    if missing := names.keys() - columns.keys():
        raise InvalidRequestError(f"'inputs' lacks {sorted(missing)}.")
    return columns


def _is_base64(value: object) -> bool:
    return isinstance(value, dict) and len(value) == 1 and isinstance(value.get("b64"), str)


def _has_names(value: object) -> bool:
    return isinstance(value, dict) and not _is_base64(value)


def _to_array(name: str, value: Any, dtype: np.dtype) -> np.ndarray:
    if dtype not in _JSON_TYPES:
        raise RequestError(
            StatusCode.UNIMPLEMENTED, f"input {name!r} is {dtype}, which only gRPC can carry."
        )
    # np.array alone would take true for 1, 1.5 for 1 and "1" for 1.0.
    shape: list[int] = []
    items = [value]
    while (types := set(map(type, items))) == {list}:
        sizes = set(map(len, items))
        if len(sizes) > 1:
            raise InvalidRequestError(
                f"input {name!r} is ragged: axis {len(shape)} has lists of {min(sizes)} "
                f"and of {max(sizes)} items."
            )
        if len(shape) == _MAX_RANK:
            raise InvalidRequestError(f"input {name!r} has more than {_MAX_RANK} dimensions.")
        shape.append(sizes.pop())
        items = list(itertools.chain.from_iterable(items))
    if wrong := types - _JSON_TYPES[dtype]:
        raise _wrong_value(name, next(item for item in items if type(item) in wrong), dtype)
    return from_items(name, items, dtype).reshape(shape)


def from_items(name: str, items: list[Any], dtype: np.dtype) -> np.ndarray:
    """A flat array of JSON values whose types suit `dtype`."""
    if dtype.hasobject:
        items = [_to_bytes(name, item) for item in items]
    try:
        with np.errstate(over="raise"):
            return np.fromiter(items, dtype, len(items))
    except OverflowError, FloatingPointError:
        raise InvalidRequestError(f"input {name!r} has a value out of range for {dtype}.") from None


def _to_bytes(name: str, item: str | dict) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if not _is_base64(item):
        raise _wrong_value(name, item, np.dtype(object))
    # Like TF Serving, allow line breaks and missing padding.
    text = "".join(item["b64"].split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        raise InvalidRequestError(f"input {name!r} has a 'b64' that is not base64.") from None


def _wrong_value(name: str, item: object, dtype: np.dtype) -> InvalidRequestError:
    kind = "string" if dtype.hasobject else dtype
    return InvalidRequestError(
        f"input {name!r} has {reprlib.repr(item)} where a value of type {kind} belongs."
    )


def from_array(name: str, array: np.ndarray) -> Any:
    """The array in a form that orjson writes as the protocol asks."""
    items: list[Any]
    if array.dtype.hasobject:
        items = [_from_bytes(name, item) for item in array.flat]
    elif array.dtype.kind == "f" and not np.isfinite(array).all():
        # orjson would write null for NaN and Infinity.
        items = [
            x if math.isfinite(x) else orjson.Fragment(json.dumps(float(x))) for x in array.flat
        ]
    else:
        return array[()]
    return np.fromiter(items, object, array.size).reshape(array.shape).tolist()


def _from_bytes(name: str, item: bytes) -> str | dict[str, str]:
    if name.endswith("_bytes"):
        return {"b64": base64.b64encode(item).decode()}
    try:
        return item.decode()
    except UnicodeDecodeError:
        raise InvalidRequestError(
            f"output {name!r} is not UTF-8 text. Use gRPC, or end the output's name in '_bytes'."
        ) from None
