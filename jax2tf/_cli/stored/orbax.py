"""Reading an Orbax folder into NumPy arrays, whichever devices it was saved on."""

import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..._base.errors import ModelError, import_extra
from .files import reading

_TREE_FILE = "_METADATA"


def read_orbax(folder: Path) -> Any:
    """The pytree of a checkpoint, of a step, or of a manager's latest step.

    A step with several pytrees gives a dict of them by name.
    """
    ocp = import_extra("orbax.checkpoint", "checkpoints")
    with reading(folder, "an Orbax checkpoint"):
        folder = folder.resolve()
        if not (folder / _TREE_FILE).is_file() and (steps := _steps(ocp, folder)):
            folder = steps[max(steps)]
            print(f"Reading the latest step, {folder}", file=sys.stderr)
        if any(ocp.utils.TMP_DIR_SUFFIX in path.name for path in (folder, folder.parent)):
            raise ModelError(f"Orbax never finished writing {folder}. Use another checkpoint.")
        if (folder / _TREE_FILE).is_file():
            return _restore(ocp, folder)
        items = sorted(file.parent for file in folder.glob(f"*/{_TREE_FILE}"))
        items = [item for item in items if ocp.utils.TMP_DIR_SUFFIX not in item.name]
        # Only a step has these. Any other folder with checkpoints in it leaves the choice open.
        if not (items and (folder / "_CHECKPOINT_METADATA").is_file()):
            inside = [*items, *folder.glob("*.safetensors"), *folder.glob("*.npz")]
            advice = f"Name one, such as {inside[0]}." if inside else "Use a loader function."
            raise ModelError(f"{folder} is no Orbax checkpoint of a pytree. {advice}")
        trees = {item.name: _restore(ocp, item) for item in items}
        return trees if len(trees) > 1 else trees[items[0].name]


def _steps(ocp: Any, root: Path) -> dict[int, Path]:
    """The finished steps. Those of several managers, under several prefixes, have no latest."""
    if (root / "_CHECKPOINT_METADATA").is_file():
        return {}
    paths = list(map(Path, ocp.utils.checkpoint_steps_paths(root)))
    if len({path.name.rpartition("_")[0] for path in paths}) > 1:
        raise ModelError(f"{root} holds the steps of several runs. Name one, such as {paths[0]}.")
    return {int(path.name.rpartition("_")[2]): path for path in paths}


def _restore(ocp: Any, folder: Path) -> Any:
    def on_the_host(leaf: Any) -> Any:
        is_array = type(leaf) is ocp.metadata.ArrayMetadata
        return ocp.RestoreArgs(restore_type=np.ndarray if is_array else None)

    handler, path = ocp.PyTreeCheckpointHandler(), import_extra("etils.epath", "checkpoints").Path
    try:
        how = jax.tree.map(on_the_host, handler.metadata(path(folder)).tree)
        return handler.restore(path(folder), args=ocp.args.PyTreeRestore(restore_args=how))
    finally:
        handler.close()
