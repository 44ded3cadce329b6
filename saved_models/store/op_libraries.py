"""Ops that are no part of TensorFlow, and loading the libraries that are known to have them.

A graph's op names only select from the table here. A model's files never name code to run.
"""

import dataclasses
import importlib.util
from collections.abc import Iterable
from pathlib import Path

import tensorflow as tf

from jax2tf._base.errors import MissingExtraError, ModelError
from jax2tf._base.graphs.walk import all_nodes, reachable_nodes

_MAX_LISTED_OPS = 4


@dataclasses.dataclass(frozen=True)
class OpLibrary:
    package: str
    module: str
    extra: str
    files: str  # a pattern for its shared objects, under the module's folder
    ops: frozenset[str]

    def load(self) -> None:
        """Registers the ops. Importing the module would import Keras, and with it JAX."""
        spec = importlib.util.find_spec(self.module)
        if spec is None or spec.origin is None:
            raise MissingExtraError(
                f"the model needs {self.package}, from the '{self.extra}' extra. "
                f'In a clone of jax2tf, run: pip install ".[{self.extra}]"'
            )
        try:
            # Spelled as the module spells them, so that it can still be imported afterwards.
            for file in sorted(Path(spec.origin).parent.glob(self.files)):
                tf.load_op_library(str(file))
        except tf.errors.OpError as error:
            raise MissingExtraError(
                f"the installed {self.package} does not load in TensorFlow {tf.__version__} "
                f"({error.message[-200:]}). Install the release of the same number."
            ) from error


_TEXT_OPS = """
    CaseFoldUTF8 ConstrainedSequence FastBertNormalize FastWordpieceTokenizeWithOffsets
    FindSourceOffsets MaxSpanningTree NormalizeUTF8 NormalizeUTF8WithOffsetsMap PhraseTokenize
    RegexSplitWithOffsets RougeL SentenceFragments SentenceFragmentsV2 SentencepieceDetokenizeOp
    SentencepieceIdToStringOp SentencepieceOp SentencepieceStringToIdOp SentencepieceTokenizeOp
    SentencepieceTokenizeWithOffsetsOp SentencepieceVocabSizeOp SplitMergeTokenizeWithOffsets
    TFText>BoiseTagsToOffsets TFText>ByteSplitByOffsets TFText>ByteSplitWithOffsets
    TFText>FastSentencepieceDetokenize TFText>FastSentencepieceTokenize
    TFText>FastWordpieceDetokenize TFText>NgramsStringJoin TFText>OffsetsToBoiseTags
    TFText>PhraseDetokenize TFText>RoundRobinGenerateMasks TFText>RoundRobinTrim TFText>Utf8Binarize
    TFText>WhitespaceTokenizeWithOffsetsV2 TokenizerFromLogits UnicodeScriptTokenizeWithOffsets
    WhitespaceTokenizeWithOffsets WordpieceTokenizeWithOffsets
"""
TEXT = OpLibrary(
    "tensorflow-text", "tensorflow_text", "text", "python/*/_*.so", frozenset(_TEXT_OPS.split())
)
KNOWN_LIBRARIES = (TEXT,)
# tensorflow-text 2.15 has all of those ops. TF Serving up to 2.19.1 links 2.12.1, without these.
NOT_IN_TF_SERVING = frozenset(
    {"TFText>RoundRobinGenerateMasks", "TFText>RoundRobinTrim", "TFText>Utf8Binarize"}
)


def op_names(graph_def: tf.compat.v1.GraphDef, *, served_only: bool = False) -> set[str]:
    """The graph's ops, or those that a server can run. A node may name a function instead."""
    nodes = reachable_nodes(graph_def) if served_only else all_nodes(graph_def)
    functions = {function.signature.name for function in graph_def.library.function}
    return {node.op for node in nodes} - functions


def provide_ops(ops: Iterable[str], path: Path) -> None:
    """Loads the known libraries that have a model's ops, and raises if one is still missing."""
    missing = _unregistered(ops)
    for library in KNOWN_LIBRARIES:
        if missing & library.ops:
            library.load()
    if missing := _unregistered(missing):
        raise ModelError(
            f"'{path}' uses {listed(missing)}, which TensorFlow {tf.__version__} does not have. "
            "Name the library that does with --op_library=MODULE or --op_library=FILE.so; in "
            "Python, import it or call tf.load_op_library first. If a newer TensorFlow wrote the "
            "model, upgrade."
        )


def listed(ops: Iterable[str]) -> str:
    """For example, "the ops A, B, C, D and 2 more"."""
    names = sorted(ops)
    text = ", ".join(names[:_MAX_LISTED_OPS])
    if len(names) > _MAX_LISTED_OPS:
        text += f" and {len(names) - _MAX_LISTED_OPS} more"
    return f"the op {text}" if len(names) == 1 else f"the ops {text}"


def _unregistered(ops: Iterable[str]) -> set[str]:
    graph, missing = tf.Graph(), set()
    for op in ops:
        try:
            graph.op_def_for_type(op)
        except RuntimeError, tf.errors.NotFoundError:
            missing.add(op)
    return missing
