"""Write a JAX function as a model, and check it against JAX.

SOURCE is a serialized jax.export file, or a reference: module:attribute or file.py:attribute.
The attribute is a function, a module of Flax or Equinox, a jax2tf.Signature or a dict of them.
A PATH that ends in .tflite, .onnx or .vmfb gets a file of that format, and any other a SavedModel.

  jax2tf export model.py:apply models/classifier --params=weights.safetensors \\
      --input='image=float32[batch,224,224,3]' --version=next
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from absl import flags as absl

import jax2tf

from .._base.errors import Error
from . import references
from .errors import UsageError, check_target, running_users_code

ARGUMENTS = ("SOURCE", "PATH")

# The function that writes each format.
_SAVERS = {".tflite": "save_tflite", ".onnx": "save_onnx", ".vmfb": "save_iree"}
_VALUES = {
    "params": "The weights, which are passed as the first argument: an Orbax folder, a "
    ".safetensors or .npz file, or a reference to them or to a function that loads them.",
    "params_key": "The part of the weights to use, such as state/params.",
    "examples": "Requests to verify the model on: an .npz file with an array for each input, or a "
    "reference to argument tuples or to a function that loads them.",
}
_REFERENCES = {
    "preprocess": "A reference to a TensorFlow function that runs first.",
    "postprocess": "A reference to a TensorFlow function that runs last.",
}
# The flags that go to `save` as they are.
_PLAIN = (
    partial(
        absl.DEFINE_enum,
        "backend",
        "auto",
        ["tf", "xla", "auto", "fastest"],
        "Plain ops, one XLA program, plain ops where they exist, or whichever is timed faster.",
    ),
    partial(
        absl.DEFINE_enum, "precision", None, ["bfloat16", "int8"], "Trades accuracy for speed."
    ),
    partial(
        absl.DEFINE_enum,
        "quantize",
        None,
        ["float16", "dynamic", "int8", "int16x8"],
        "For a .tflite file: float16, dynamic, or with --examples, int8 or int16x8.",
    ),
    partial(
        absl.DEFINE_enum,
        "cpu",
        None,
        ["generic", "host"],
        "For a .vmfb file: generic, or host for code that needs this CPU's instructions.",
    ),
    partial(
        absl.DEFINE_string,
        "min_tf_version",
        None,
        "The oldest TensorFlow that must run the model, such as 2.18.",
    ),
    partial(
        absl.DEFINE_multi_string,
        "polymorphic_shapes",
        None,
        "Once for each argument of the JAX function, such as 'batch, 2*n'.",
    ),
    partial(
        absl.DEFINE_multi_string,
        "polymorphic_constraints",
        None,
        "A fact about the named sizes, such as 'length <= 512'. May be repeated.",
    ),
    partial(absl.DEFINE_list, "platforms", None, "For example cpu,cuda."),
    partial(
        absl.DEFINE_bool,
        "trainable",
        False,
        "Keep the original weights and a gradient, for fine-tuning.",
    ),
    partial(
        absl.DEFINE_bool,
        "store_examples",
        False,
        "Ship the examples in the model. By default it holds made-up inputs of their shapes.",
    ),
    partial(
        absl.DEFINE_float,
        "tolerance",
        None,
        "The largest absolute error to accept in a float output.",
        lower_bound=0,
    ),
    partial(
        absl.DEFINE_bool,
        "independent_rows",
        None,
        "No row of a batch influences another, even if that cannot be proved.",
    ),
)
FLAGS = (
    partial(
        absl.DEFINE_multi_string,
        "input",
        None,
        "Once for each argument: [NAME=]DTYPE[SIZES], where a size is a number, a name or None; "
        "or a reference to a pytree of tf.TensorSpec.",
    ),
    *(partial(absl.DEFINE_string, name, None, text) for name, text in _VALUES.items()),
    partial(
        absl.DEFINE_string,
        "params_separator",
        "/",
        "Where the names in a .safetensors or .npz file nest into dicts. Empty keeps them flat.",
    ),
    partial(
        absl.DEFINE_enum,
        "params_numbers",
        None,
        ["integers", "text"],
        "What the keys such as 0 and 1 in a checkpoint were, before it stored them as text.",
    ),
    *(partial(absl.DEFINE_string, name, None, text) for name, text in _REFERENCES.items()),
    partial(
        absl.DEFINE_string,
        "version",
        None,
        "A number, or next. PATH is then a TF Serving base path.",
    ),
    partial(
        absl.DEFINE_list,
        "batch_buckets",
        None,
        "Batch sizes to pad to on the XLA back end, such as 1,8,32.",
    ),
    *_PLAIN,
)


def run(flags: absl.FlagValues, source: str, path: str) -> None:
    plain = [flags[define.args[0]] for define in _PLAIN]
    options: dict[str, Any] = {flag.name: flag.value for flag in plain if flag.present}
    if flags.version == "next":
        options["version"] = "next"
    elif flags.version is not None:
        options["version"] = _number("version", flags.version)
    if flags.batch_buckets:
        options["batch_buckets"] = [_number("batch_buckets", size) for size in flags.batch_buckets]
    for name in ("params_key", "params_separator", "params_numbers"):
        if flags[name].present and not flags.params:
            raise UsageError(f"--{name} needs --params.")
    from . import input_specs

    with running_users_code():
        inputs, named_shapes = input_specs.parse(flags.input or [])
        if any(named_shapes) and not flags.preprocess:
            options.setdefault("polymorphic_shapes", named_shapes)
        function = references.load_source(source)
        options |= {name: flags[name].value for name in _REFERENCES if flags[name].value}
        save = _saver(path, function, options)
        if callable(function) and not inputs:
            raise UsageError(f"give one --input for each argument of {source}.")
        if callable(function) and flags.quantize in ("int8", "int16x8") and not flags.examples:
            raise UsageError(f"--quantize={flags.quantize} takes its ranges from --examples.")
        check_target(flags.min_tf_version, flags.platforms)
        options["inputs"] = inputs or None
        options |= {
            name: references.resolve(options[name]) for name in _REFERENCES if name in options
        }
        # These import JAX, whose environment variables the user's file may have set by now.
        from .stored import examples, files, params

        hint = ""
        if flags.params:
            options["params"], hint = params.load(
                flags.params, flags.params_separator, flags.params_key, flags.params_numbers
            )
        if flags.examples and (file := files.as_path("examples", flags.examples)):
            function, options["examples"] = examples.with_examples(file, function, options)
        elif flags.examples:
            options["examples"] = params.loaded(flags.examples)
    with _hinting(hint), running_users_code():
        print(save(path, function, **options))


def _saver(path: str, function: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    """The function that writes the format of `path`, if that takes all of these."""
    suffix = Path(path).suffix.lower()
    save = getattr(jax2tf, _SAVERS.get(suffix, "save"))
    kind = f"a {suffix} file" if suffix in _SAVERS else "a SavedModel"
    for name in options:
        if name not in inspect.signature(save).parameters:
            owner = {"quantize": "a .tflite file", "cpu": "a .vmfb file"}.get(name, "a SavedModel")
            raise UsageError(f"--{name} is for {owner}, but {path} is {kind}.")
    has_signatures = not callable(function) and isinstance(function, Mapping | jax2tf.Signature)
    if has_signatures and suffix in (".onnx", ".vmfb"):
        raise UsageError(f"{kind} holds no signatures. Name one function, and give its --input.")
    return save


@contextlib.contextmanager
def _hinting(hint: str) -> Iterator[None]:
    """Adds `hint` to what the user's code raises, which `running_users_code` has wrapped."""
    try:
        yield
    except Error as error:
        if not hint or type(error) is not Error:
            raise
        raise Error(f"{error}\n{hint}") from error.__cause__


def _number(flag: str, text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 20):
        raise UsageError(f"--{flag} has {text!r:.80} where a whole number belongs.")
    return int(text)
