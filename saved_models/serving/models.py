"""Keeps the wanted versions of each model loaded, and finds the one that a request names."""

import gc
import logging
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from grpc import StatusCode
from tensorflow_serving.apis.get_model_status_pb2 import ModelVersionStatus

from jax2tf._base.errors import Error, ModelError

from ..store.folder import brief, is_saved_model, versions
from .config import ModelConfig
from .options import ConfigError, ServerOptions
from .servable import Loader, Servable
from .status import InvalidRequestError, RequestError

_log = logging.getLogger(__name__)


class NoVersionError(ModelError):
    """A base path has no version to serve, which may change at any moment."""


class LabelError(ConfigError):
    """A label would point at a version that cannot answer."""


class ModelSpec(NamedTuple):
    """What a request asks for. With neither version nor label, that is the newest version."""

    name: str
    version: int | None = None
    label: str | None = None


class _Routes(NamedTuple):
    servables: Mapping[int, Servable]
    labels: Mapping[str, int]


class _Failure(NamedTuple):
    files: set[tuple[Path, int, int]]
    attempts: int
    time: float


class ServedModel:
    """The versions of one model.

    One thread at a time calls `update`. It replaces `routes` and `statuses` whole, so readers need
    no lock.
    """

    def __init__(self, name: str, options: ServerOptions, loader: Loader) -> None:
        self._name, self._options, self._loader = name, options, loader
        self.routes = _Routes({}, {})
        self.statuses: Mapping[int, ModelVersionStatus] = {}
        self._failures: dict[Path, _Failure] = {}

    def update(self, config: ModelConfig) -> list[Error]:
        """Relabels, loads and unloads, in that order, so that no request finds a gap."""
        self.routes = self.routes._replace(labels=config.labels)
        try:
            folders = versions(config.base_path)
        except OSError as error:
            kind = NoVersionError if isinstance(error, FileNotFoundError) else ModelError
            return [kind(f"cannot read the base path '{config.base_path}': {error.strerror}.")]
        wanted = {version: folders[version] for version in config.select(folders)}
        self._failures = {p: f for p, f in self._failures.items() if p in wanted.values()}
        errors: list[Error] = []
        for version, path in wanted.items():
            if self._should_load(version, path) and (failure := self._load(version, path)):
                errors.append(failure)
        servables = self.routes.servables
        if not wanted:
            errors.append(_no_versions_error(config, folders))
        keep_old = wanted and not wanted.keys() & servables.keys()
        self.retain(set(servables if keep_old else wanted), config.labels)
        return errors

    def retain(self, kept: set[int], labels: Mapping[str, int]) -> None:
        """Unloads every other version. Requests that are running on one still finish."""
        dropped = self.routes.servables.keys() - kept
        servables = {v: servable for v, servable in self.routes.servables.items() if v in kept}
        self.routes = _Routes(servables, labels)
        for version in dropped:
            self._set_status(version, "END")
            _log.info("Unloaded %s version %d", self._name, version)

    def _should_load(self, version: int, path: Path) -> bool:
        if (failure := self._failures.get(path)) is None:
            servable = self.routes.servables.get(version)
            return servable is None or servable.path.parent != path.parent
        # A version that was still being copied gets its next try as soon as it changes.
        waited = (time.monotonic() - failure.time) * 1e6
        return failure.files != _list_files(path) or (
            failure.attempts <= self._options.max_num_load_retries
            and waited >= self._options.load_retry_interval_micros
        )

    def _load(self, version: int, path: Path) -> Error | None:
        files = _list_files(path)
        previous = self._failures.pop(path, None)
        replaces = version in self.routes.servables
        if not replaces:
            self._set_status(version, "LOADING")
        try:
            servable = self._loader.load(path)
        except Exception as cause:  # Whatever a version holds, polling must go on.
            error = cause
            if not isinstance(error, Error):
                error = ModelError(f"cannot load '{path}': {type(cause).__name__}: {brief(cause)}")
            attempts = previous.attempts + 1 if previous else 1
            self._failures[path] = _Failure(files, attempts, time.monotonic())
            if not replaces:
                self._set_status(version, "END", error)
            return error
        self.routes = self.routes._replace(servables={**self.routes.servables, version: servable})
        self._set_status(version, "AVAILABLE")
        _log.info("Serving %s version %d from %s", self._name, version, path)
        return None

    def _set_status(self, version: int, state: str, error: Error | None = None) -> None:
        status: Any = {"error_code": "UNKNOWN", "error_message": str(error)} if error else {}
        new = ModelVersionStatus(version=version, state=state, status=status)
        self.statuses = {**self.statuses, version: new}


class Models:
    """Every model of a server. Names are keys into the configuration, and never become paths."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._loader = Loader(options)
        self._updating = threading.Lock()
        self.configs: list[ModelConfig] = []
        self._models: dict[str, ServedModel] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._models

    def update(self, configs: list[ModelConfig] | None = None) -> list[Error]:
        """Follows the disk, and `configs` if given. Returns what went wrong; the rest is applied.

        Raises:
          LabelError: then nothing has changed.
        """
        with self._updating:
            if configs is not None:
                for config in configs:
                    self._check_labels(config)
                self.configs = configs
            return self._follow(self.configs)

    def unavailable(self) -> list[str]:
        """The configured models that have no version loaded."""
        loaded = {name for name, model in self._models.items() if model.routes.servables}
        return [config.name for config in self.configs if config.name not in loaded]

    def _check_labels(self, config: ModelConfig) -> None:
        model = self._models.get(config.name)
        servables, labels = model.routes if model else ({}, {})
        allows_new = self._options.allow_version_labels_for_unavailable_models
        for label, version in config.labels.items():
            is_moved = labels.get(label, version) != version
            if version in servables or (allows_new and not is_moved):
                continue
            advice = "Load the version first, and then label it"
            if not is_moved:
                advice += ", or pass --allow_version_labels_for_unavailable_models"
            raise LabelError(
                f"the label {label!r} of {config.name} points at version {version}, which is not "
                f"available. {advice}."
            )

    def _follow(self, configs: list[ModelConfig]) -> list[Error]:
        before = [model.statuses for model in self._models.values()]
        errors = []
        for config in configs:
            if config.name not in self._models:
                model = ServedModel(config.name, self._options, self._loader)
                self._models = {**self._models, config.name: model}
            errors += self._models[config.name].update(config)
        for name in self._models.keys() - {config.name for config in configs}:
            self._models[name].retain(set(), {})
        if before != [model.statuses for model in self._models.values()]:
            gc.collect()  # A graph is full of cycles, and its size is hidden from Python.
        return errors

    def find(self, target: ModelSpec) -> tuple[int, Servable]:
        model = self._models.get(target.name)
        servables, labels = model.routes if model else ({}, {})
        version = _version_of(target, labels) if model else target.version
        if version is None and servables:
            version = max(servables)
        if version is None or version not in servables:
            which = f"Latest({target.name})"
            if version is not None:
                which = f"Specific({target.name}, {version})"
            raise RequestError(StatusCode.NOT_FOUND, f"Servable not found for request: {which}")
        return version, servables[version]

    def statuses(self, target: ModelSpec) -> list[ModelVersionStatus]:
        """The state of the version asked for, or of all that were ever wanted, newest first."""
        model = self._models.get(target.name)
        if model is None or not (statuses := model.statuses):
            raise RequestError(
                StatusCode.NOT_FOUND, f"Could not find any versions of model {target.name}"
            )
        version = target.version  # TF Serving ignores a label here.
        if version is None:
            return [statuses[version] for version in sorted(statuses, reverse=True)]
        if version not in statuses:
            raise RequestError(
                StatusCode.NOT_FOUND, f"Could not find version {version} of model {target.name}"
            )
        return [statuses[version]]


def _version_of(target: ModelSpec, labels: Mapping[str, int]) -> int | None:
    if target.label is None:
        return target.version
    if target.label not in labels:
        raise InvalidRequestError(f"Unrecognized servable version label: {target.label}")
    return labels[target.label]


def _list_files(folder: Path) -> set[tuple[Path, int, int]]:
    try:
        stats = {path: path.stat() for path in folder.rglob("*")}
    except OSError:  # Someone is moving them.
        return set()
    return {(path, stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


def _no_versions_error(config: ModelConfig, folders: Mapping[int, Path]) -> ModelError:
    base = config.base_path
    if folders:
        return NoVersionError(
            f"'{base}' has the versions {sorted(folders)}, but the model_version_policy of "
            f"{config.name} asks for {sorted(config.specific or ())}."
        )
    advice = (
        "A base path holds SavedModels in folders named 1, 2 and so on, which "
        "save(..., version='next') makes."
    )
    if is_saved_model(base):
        return ModelError(f"'{base}' is a SavedModel itself, not a base path. {advice}")
    return NoVersionError(f"'{base}' holds no version. {advice}")
