"""Adding variables to the object that `tf.saved_model.save` is saving."""

import itertools
import traceback
from collections.abc import Sequence
from types import CodeType
from typing import Any

import tensorflow as tf
from tensorflow.python.saved_model import save
from tensorflow.python.trackable import autotrackable


def track_in_current_save(variables: Sequence[tf.Variable]) -> None:
    """Makes those that the saved object does not reach belong to the module being traced.

    TensorFlow allows for that, since tracing may create variables. It has no public way to tell
    which objects those are, so they come from the stack.
    """
    root = _argument_on_stack(save._build_meta_graph_impl.__code__)
    if root is None:
        return
    owner = _argument_on_stack(autotrackable.AutoTrackable._trackable_children.__code__)
    owner = root if owner is None else owner
    tracked = set(map(id, tf.train.TrackableView(root).descendants()))
    names = (f"call_tf_variable_{number}" for number in itertools.count())
    unused = (name for name in names if owner._lookup_dependency(name) is None)
    for variable in variables:
        if id(variable) not in tracked:
            owner._track_trackable(variable, next(unused))


def _argument_on_stack(code: CodeType) -> Any:
    """The first argument of the innermost running call of `code`, or None."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code is code)
    return next((frame.f_locals[code.co_varnames[0]] for frame in frames), None)
