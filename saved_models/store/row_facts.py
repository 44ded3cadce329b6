"""Which signatures may share a batch between requests.

The fact is in the graph's file, so that no copy of a folder can deliver it late or out of date.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from tensorflow.core.protobuf.meta_graph_pb2 import MetaGraphDef

from .folder import DRY_RUN_PREFIX
from .metadata import read_metadata

_COLLECTION = "jax2tf_rows"
# What `save` gives the saved object. It stays when TensorFlow saves a loaded model again.
_OUR_ATTRIBUTES = {"weights", "variables", "trainable_variables", "resources"}
_NO_PROOF = "an earlier jax2tf or tf.saved_model.save wrote it without a proof about its rows"


def write(meta_graph: MetaGraphDef, reasons: Mapping[str, str | None]) -> None:
    """Stores why each signature's rows may influence each other, or None where they cannot."""
    meta_graph.collection_def[_COLLECTION].bytes_list.value.append(json.dumps(reasons).encode())


def read(meta_graph: MetaGraphDef, *, trusted: Path | None = None) -> dict[str, str | None]:
    """What `write` stored, for every signature.

    It is empty for a model from elsewhere. One of ours that holds no such facts may mix its rows,
    unless its folder is given as `trusted`: then it mixes them only where that is on record.
    """
    if _COLLECTION in meta_graph.collection_def:
        stored = json.loads(meta_graph.collection_def[_COLLECTION].bytes_list.value[0])
    elif _is_ours(meta_graph):
        stored = _on_record(meta_graph, trusted) if trusted else {}
    else:
        return {}
    return {
        name: stored.get(name, stored.get(name.removeprefix(DRY_RUN_PREFIX), _NO_PROOF))
        for name in meta_graph.signature_def
    }


def _on_record(meta_graph: MetaGraphDef, path: Path) -> dict[str, str | None]:
    metadata = read_metadata(path)
    reasons: dict[str, str | None] = {}
    for name in meta_graph.signature_def:
        facts = metadata.signatures.get(name) if metadata else None
        if DRY_RUN_PREFIX + name in meta_graph.signature_def or (facts and facts.stateful):
            reasons[name] = "it changes its state on each call"
        elif facts and facts.seen_to_mix_rows:
            reasons[name] = "its rows influenced each other when it was saved"
        elif not name.startswith(DRY_RUN_PREFIX):
            reasons[name] = None
    return reasons


def _is_ours(meta_graph: MetaGraphDef) -> bool:
    roots = meta_graph.object_graph_def.nodes[:1]
    return {child.local_name for root in roots for child in root.children} >= _OUR_ATTRIBUTES
