"""Write a JAX function as a SavedModel, and check it against JAX.

SOURCE is a serialized jax.export file, or a reference: module:attribute or file.py:attribute.
The attribute is a function, a module of Flax or Equinox, a jax2tf.Signature or a dict of them.

  jax2tf export model.py:apply models/classifier --params=model.py:params \\
      --input='image=float32[batch,224,224,3]' --version=next
"""

from functools import partial
from typing import Any

from absl import flags as absl

import jax2tf

from . import references
from .errors import UsageError, check_target, running_users_code

ARGUMENTS = ("SOURCE", "PATH")

_REFERENCES = {
    "params": "A reference to weights, which are passed as the first argument.",
    "examples": "A reference to argument tuples, to verify the model on.",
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
    from . import input_specs

    with running_users_code():
        if flags.input:
            options["inputs"], named_shapes = input_specs.parse(flags.input)
            if any(named_shapes) and not flags.preprocess:
                options.setdefault("polymorphic_shapes", named_shapes)
        function = references.load_source(source)
        for name in _REFERENCES:
            if reference := flags[name].value:
                options[name] = references.resolve(reference)
        if callable(function) and not flags.input:
            raise UsageError(f"give one --input for each argument of {source}.")
        check_target(flags.min_tf_version, flags.platforms)
        report = jax2tf.save(path, function, **options)
    print(report)


def _number(flag: str, text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 20):
        raise UsageError(f"--{flag} has {text!r:.80} where a whole number belongs.")
    return int(text)
