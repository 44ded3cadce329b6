"""Running tf2onnx on a graph, and steering it away from the translations that change values."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from jax2tf._base.errors import first_line, import_extra

OPSET = 18  # the first with bit operations, and the last that tf2onnx is tested with


class Untranslated(Exception):
    """`causes` maps each reason to a text with the names of the ops that it applies to."""

    def __init__(self, causes: Mapping[str, str]) -> None:
        self.causes = causes


def to_onnx(function: Any, inputs: list[str], outputs: list[str]) -> Any:
    """The `ModelProto` of a concrete function, whose flat arguments and results get these names.

    This is `tf2onnx.convert.from_function` without Grappler, whose algebra loses NaN.
    """
    tf2onnx = import_extra("tf2onnx", "onnx")
    sources, results = ([x.name for x in side] for side in (function.inputs, function.outputs))
    with tf.Graph().as_default() as graph, _collecting_errors() as causes:
        tf.import_graph_def(function.graph.as_graph_def(add_shapes=True), name="")
        try:
            translated = tf2onnx.tfonnx.process_tf_graph(
                graph,
                continue_on_error=True,
                opset=OPSET,
                custom_rewriter=[_choose_exact_ops],
                input_names=sources,
                output_names=results,
                tensors_to_rename=dict(zip([*sources, *results], [*inputs, *outputs])),
            )
            if not causes:
                return tf2onnx.optimizer.optimize_graph(translated).make_model("")
        except Exception as error:  # it fails with whatever its code runs into
            if not causes:
                causes[f"tf2onnx fails: {first_line(error)}"] = str(error)
    raise Untranslated(causes)


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.causes: dict[str, str] = {}

    def emit(self, record: logging.LogRecord) -> None:
        match record.exc_info, record.args:
            case (_, Exception() as error, _), (str(name), *_):
                cause = f"tf2onnx fails: {first_line(error)}"
            case None, (str(name), str(op)):
                cause = f"tf2onnx has no {op}"
            case _:
                return
        self.causes[cause] = f"{self.causes.get(cause, '')}{name} "


@contextlib.contextmanager
def _collecting_errors() -> Iterator[dict[str, str]]:
    """tf2onnx only logs an op that it cannot translate, and goes on to write an invalid file."""
    logger, collector = logging.getLogger("tf2onnx"), _Collector()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(collector)
    logger.setLevel(logging.ERROR)
    logger.propagate = False
    try:
        yield collector.causes
    finally:
        logger.removeHandler(collector)
        logger.setLevel(level)
        logger.propagate = propagate


def _choose_exact_ops(graph: Any, nodes: list[Any]) -> list[Any]:
    """tf2onnx still avoids ops and types that early runtimes lacked, at the cost of exactness."""
    utils = import_extra("tf2onnx.utils", "onnx")

    def dtype(tensor: str) -> np.dtype:
        return np.dtype(utils.map_onnx_to_numpy_type(graph.get_dtype(tensor)))

    for node in list(nodes):
        match node.type:
            case "SelectV2" if dtype(node.output[0]).kind == "f":
                node.set_attr("handles_nan", 1)  # or it multiplies both cases by 0 and 1
            case "Less" | "Greater":  # it would compare integers as floats
                _rename(node, node.type)
            case "FloorMod":  # it would subtract a rounded product. The rules pass magnitudes.
                _rename(node, "Mod", fmod=int(dtype(node.output[0]).kind == "f"))
            case "Bitcast":
                old, new = dtype(node.input[0]), dtype(node.output[0])
                if {old.kind, new.kind} == {"i", "u"} and old.itemsize == new.itemsize:
                    _rename(node, "Cast", to=graph.get_dtype(node.output[0]))
            case "TopKV2":  # it rounds the keys, unless it takes the sorted ones for float32
                graph.set_dtype(node.output[0], utils.map_numpy_to_onnx_dtype(np.float32))
    return graph.get_nodes()


def _rename(node: Any, op: str, **attributes: int) -> None:
    node.type, node.skip_conversion = op, True
    for name, value in attributes.items():
        node.set_attr(name, value)
