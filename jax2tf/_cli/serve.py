"""Serve SavedModels over TF Serving's REST and gRPC protocols.

  jax2tf serve --model_name=classifier --model_base_path=models/classifier --rest_api_port=8501

New versions are picked up as they appear. SIGTERM or Ctrl-C answers the requests already taken,
then exits; a second one exits at once. As on TF Serving, an unknown argument is only a warning.
"""

import contextlib
import dataclasses
import difflib
import gc
import importlib.metadata
import logging
import os
import signal
import threading
from collections.abc import Iterator, Sequence
from functools import partial

from absl import flags as absl

from jax2tf.saved_models.serving.options import DRAIN_SECONDS, IGNORED_FLAGS, ServerOptions

from .._base.errors import import_extra
from . import op_library
from .errors import checking_flags

ARGUMENTS = ()
TAKES_UNKNOWN = True

_DEFINERS: dict = {
    str: absl.DEFINE_string,
    int: absl.DEFINE_integer,
    float: absl.DEFINE_float,
    bool: absl.DEFINE_bool,
}
_FIELDS = dataclasses.fields(ServerOptions)
FLAGS = (
    *(partial(_DEFINERS[f.type], f.name, f.default, f.metadata["help"]) for f in _FIELDS),
    partial(
        absl.DEFINE_integer,
        "max_tensor_memory_in_mb",
        None,
        "Fail a request for which the tensors of all models, weights included, would need more.",
        lower_bound=1,
    ),
    op_library.FLAG,
    partial(absl.DEFINE_bool, "version", None, "Print the versions of jax2tf and TensorFlow."),
    *(
        partial(_DEFINERS[kind], name, None, f"Ignored: {reason}.")
        for name, (kind, reason) in IGNORED_FLAGS.items()
    ),
)
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_GRACE_SECONDS = 5

_log = logging.getLogger("jax2tf")


def run(flags: absl.FlagValues, *unknown: str) -> None:
    import tensorflow as tf

    if flags.version:
        print(f"jax2tf serve: {importlib.metadata.version('jax2tf')}")
        print(f"TensorFlow Library: {tf.__version__}")
        return
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    _log.setLevel(logging.INFO)
    _warn_of_unused(flags, unknown)
    with checking_flags():
        options = ServerOptions(**{field.name: getattr(flags, field.name) for field in _FIELDS})
    if megabytes := flags.max_tensor_memory_in_mb:
        # TensorFlow reads these when it makes its first device.
        os.environ.update(
            TF_CPU_ALLOCATOR_USE_BFC="true", TF_CPU_BFC_MEM_LIMIT_IN_MB=str(megabytes)
        )
    server = import_extra("jax2tf.saved_models.serving.server", "serve")
    op_library.load(flags.op_library)
    gc.freeze()  # Or each full collection would stall requests while it walks TensorFlow's modules.
    with _stop_request() as stop, server.Server(options, stop.is_set):
        if not options.rest_api_port:
            _log.info("REST is off. --rest_api_port=8501 turns it on")
        if not megabytes:
            _log.info(
                "A request may make a model use all memory. --max_tensor_memory_in_mb caps it"
            )
        stop.wait()
        _log.info("Draining")
        _abandon_requests_after(DRAIN_SECONDS + _GRACE_SECONDS)
    # No client waits for what still runs now.
    _abandon_requests_after(_GRACE_SECONDS)


def _warn_of_unused(flags: absl.FlagValues, unknown: Sequence[str]) -> None:
    for argument in unknown:
        close = difflib.get_close_matches(argument.lstrip("-").partition("=")[0], flags, 1, 0.8)
        hint = f". Did you mean --{close[0]}?" if close else ""
        _log.warning("Ignoring the unknown argument %s%s", argument, hint)
    for name, (_, reason) in IGNORED_FLAGS.items():
        if flags[name].present:
            _log.warning("Ignoring --%s: %s", name, reason)
    if flags.enable_per_model_batching_parameters and not flags.enable_batching:
        _log.warning("Ignoring --enable_per_model_batching_parameters without --enable_batching")


def _abandon_requests_after(seconds: float) -> None:
    """Python would wait for their threads, and nothing can stop a loop within XLA."""

    def abandon() -> None:
        _log.error("Exiting with requests that are still running")
        os._exit(1)

    timer = threading.Timer(seconds, abandon)
    timer.daemon = True
    timer.start()


@contextlib.contextmanager
def _stop_request() -> Iterator[threading.Event]:
    """An event that the first signal sets. A second one ends the process there and then."""
    stop = threading.Event()

    def on_signal(*_: object) -> None:
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        stop.set()

    handlers = {number: signal.signal(number, on_signal) for number in _STOP_SIGNALS}
    try:
        yield stop
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
