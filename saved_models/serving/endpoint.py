"""The signatures of a loaded version, which check each request before an engine runs it."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from grpc import StatusCode
from tensorflow.core.protobuf.meta_graph_pb2 import SignatureDef

from jax2tf._base.types import NamedArrays

from ..runtime.engine import Engine, EngineError
from ..runtime.session import dense
from ..store.folder import DEFAULT_SIGNATURE
from ..store.tensors import described
from .status import InvalidRequestError, RequestError

CLASSIFY = tf.saved_model.CLASSIFY_METHOD_NAME
REGRESS = tf.saved_model.REGRESS_METHOD_NAME
_PREDICT_METHODS = (tf.saved_model.PREDICT_METHOD_NAME, CLASSIFY, REGRESS)


class Endpoint:
    """One signature, which checks each request against `definition` and gives it to `engine`.

    Attributes:
      inputs, outputs: its dense tensors. The protocol has no way to carry any others.
      checked_method: its method_name, if calls must agree with that.
    """

    def __init__(
        self, name: str, definition: SignatureDef, engine: Engine, checks_method: bool
    ) -> None:
        self.name, self.engine = name, engine
        self.checked_method = definition.method_name if checks_method else None
        self.inputs = described(dense(definition.inputs))
        self.outputs = described(dense(definition.outputs))
        self.all_inputs, self.all_outputs = sorted(definition.inputs), sorted(definition.outputs)
        self.dtypes = {key: tf.as_dtype(tensor.dtype) for key, tensor in self.inputs.items()}
        self.numpy_dtypes = {key: np.dtype(d.as_numpy_dtype) for key, d in self.dtypes.items()}
        self._defaults = {key: tf.make_ndarray(value) for key, value in definition.defaults.items()}
        self._is_dense = [*self.inputs, *self.outputs] == [*self.all_inputs, *self.all_outputs]

    def __call__(self, inputs: NamedArrays, timeout: float | None = None) -> NamedArrays:
        """Runs on arrays of the right dtypes, and gives up after `timeout` seconds."""
        inputs = self._defaults | inputs
        if missing := self.inputs.keys() - inputs.keys():
            raise InvalidRequestError(f"the request lacks the inputs {sorted(missing)}.")
        # An engine checks nothing, and its graph was optimised for these shapes.
        for name, expected in self.inputs.items():
            if not expected.accepts(inputs[name].shape):
                raise InvalidRequestError(
                    f"input {name!r} has shape {inputs[name].shape}, "
                    f"but the model expects {expected.shape}."
                )
        try:
            return self.engine(self.name, inputs, timeout)
        except EngineError as error:
            raise RequestError.from_tf(error) from None

    def outputs_to_predict(self, output_filter: Sequence[str] = ()) -> Sequence[str]:
        """The outputs that a Predict call returns. Raises if there can be no such call."""
        if self.checked_method is not None and self.checked_method not in _PREDICT_METHODS:
            raise RequestError(
                StatusCode.INTERNAL,
                f"signature {self.name!r} has the method_name {self.checked_method!r}, "
                f"but Predict needs one of {_PREDICT_METHODS}.",
            )
        names = list(output_filter) or self.all_outputs
        if output_filter and len(set(self.all_outputs).intersection(names)) != len(names):
            raise InvalidRequestError(
                f"output_filter may name each of {self.all_outputs} once, but is {names}."
            )
        if not (self._is_dense and names):
            self._refuse_composites(names)
        return names

    def _refuse_composites(self, outputs: Sequence[str]) -> None:
        found = [name for name in self.all_inputs if name not in self.inputs]
        found += [name for name in outputs if name not in self.outputs]
        if found or not outputs:
            raise InvalidRequestError(
                f"signature {self.name!r} needs dense inputs and at least one dense output, and "
                f"{found} are not. Save a sparse or ragged tensor as its dense components."
            )


class Endpoints(dict[str, Endpoint]):
    """A version's signatures by name."""

    @classmethod
    def of(
        cls, definitions: Mapping[str, SignatureDef], engine: Engine, checks_method: bool
    ) -> Endpoints:
        return cls(
            (name, Endpoint(name, definition, engine, checks_method))
            for name, definition in definitions.items()
        )

    def find(self, name: str, if_missing: StatusCode = StatusCode.INVALID_ARGUMENT) -> Endpoint:
        """The signature that a request names. The calls differ in their code for none."""
        name = name or DEFAULT_SIGNATURE
        if name not in self:
            raise RequestError(
                if_missing, f'Serving signature "{name}" not found. The model has {sorted(self)}.'
            )
        return self[name]
