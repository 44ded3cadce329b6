"""Serve SavedModels over TF Serving's REST and gRPC protocols.

  jax2tf serve --model_name=classifier --model_base_path=models/classifier --rest_api_port=8501

New versions are picked up as they appear. SIGTERM or Ctrl-C answers the requests already taken,
then exits; a second one exits at once.
"""

import contextlib
import dataclasses
import gc
import logging
import signal
import threading
from collections.abc import Iterator
from functools import partial

from absl import flags as absl

from jax2tf.saved_models.serving.options import ServerOptions

from .._base.errors import import_extra
from . import op_library
from .errors import checking_flags

ARGUMENTS = ()

_DEFINERS: dict = {
    str: absl.DEFINE_string,
    int: absl.DEFINE_integer,
    float: absl.DEFINE_float,
    bool: absl.DEFINE_bool,
}
_FIELDS = dataclasses.fields(ServerOptions)
_XLA_HELP = "Accepted, as by TF Serving. Here XLA is always on."
FLAGS = (
    *(partial(_DEFINERS[f.type], f.name, f.default, f.metadata["help"]) for f in _FIELDS),
    partial(absl.DEFINE_bool, "xla_cpu_compilation_enabled", True, _XLA_HELP),
    partial(absl.DEFINE_bool, "xla_gpu_compilation_enabled", True, _XLA_HELP),
    op_library.FLAG,
)
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def run(flags: absl.FlagValues) -> None:
    with checking_flags():
        options = ServerOptions(**{field.name: getattr(flags, field.name) for field in _FIELDS})
    server = import_extra("jax2tf.saved_models.serving.server", "serve")
    op_library.load(flags.op_library)
    gc.freeze()  # Or each full collection would stall requests while it walks TensorFlow's modules.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log = logging.getLogger("jax2tf")
    log.setLevel(logging.INFO)
    with _stop_request() as stop, server.Server(options):
        if not options.rest_api_port:
            log.info("REST is off. --rest_api_port=8501 turns it on")
        stop.wait()
        log.info("Draining")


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
