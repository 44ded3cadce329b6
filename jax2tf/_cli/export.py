"""Write a JAX function as a SavedModel, and check it against JAX.

SOURCE is a serialized jax.export file, or a reference: module:attribute or file.py:attribute.
The attribute is a function, a module of Flax or Equinox, a jax2tf.Signature or a dict of them.

  jax2tf export model.py:apply models/classifier --params=model.py:params \\
      --input='image=float32[batch,224,224,3]' --version=next
"""

from typing import Any

from absl import flags as absl

import jax2tf

from .._compat.tensorflow.startup import import_tensorflow_alone
from . import references
from .errors import UsageError, checking_flags, running_users_code

ARGUMENTS = ("SOURCE", "PATH")

_REFERENCES = {
    "params": "A reference to weights, which are passed as the first argument.",
    "examples": "A reference to argument tuples, to verify the model on.",
    "preprocess": "A reference to a TensorFlow function that runs first.",
    "postprocess": "A reference to a TensorFlow function that runs last.",
}
# The flags that go to `save` as they are.
_PLAIN = (
    *("backend", "precision", "min_tf_version", "platforms", "trainable"),
    *("polymorphic_shapes", "polymorphic_constraints"),
    *("store_examples", "tolerance", "independent_rows"),
)


def define(flags: absl.FlagValues) -> None:
    text = (
        "Once for each argument: [NAME=]DTYPE[SIZES], where a size is a number, a name or None; "
        "or a reference to a pytree of tf.TensorSpec."
    )
    absl.DEFINE_multi_string("input", None, text, flag_values=flags)
    for name, text in _REFERENCES.items():
        absl.DEFINE_string(name, None, text, flag_values=flags)
    text = "Plain ops, one XLA program, plain ops where they exist, or whichever is timed faster."
    absl.DEFINE_enum("backend", "auto", ["tf", "xla", "auto", "fastest"], text, flag_values=flags)
    text = "Trades accuracy for speed."
    absl.DEFINE_enum("precision", None, ["bfloat16"], text, flag_values=flags)
    text = "The oldest TensorFlow that must run the model, such as 2.18."
    absl.DEFINE_string("min_tf_version", None, text, flag_values=flags)
    text = "A number, or next. PATH is then a TF Serving base path."
    absl.DEFINE_string("version", None, text, flag_values=flags)
    text = "Once for each argument of the JAX function, such as 'batch, 2*n'."
    absl.DEFINE_multi_string("polymorphic_shapes", None, text, flag_values=flags)
    text = "A fact about the named sizes, such as 'length <= 512'. May be repeated."
    absl.DEFINE_multi_string("polymorphic_constraints", None, text, flag_values=flags)
    absl.DEFINE_list("platforms", None, "For example cpu,cuda.", flag_values=flags)
    text = "Batch sizes to pad to on the XLA back end, such as 1,8,32."
    absl.DEFINE_list("batch_buckets", None, text, flag_values=flags)
    text = "Keep the original weights and a gradient, for fine-tuning."
    absl.DEFINE_bool("trainable", False, text, flag_values=flags)
    text = "Ship the examples in the model. By default it holds made-up inputs of their shapes."
    absl.DEFINE_bool("store_examples", False, text, flag_values=flags)
    text = "The largest absolute error to accept in a float output."
    absl.DEFINE_float("tolerance", None, text, lower_bound=0, flag_values=flags)
    text = "No row of a batch influences another, even if that cannot be proved."
    absl.DEFINE_bool("independent_rows", None, text, flag_values=flags)


def run(flags: absl.FlagValues, source: str, path: str) -> None:
    options: dict[str, Any] = {name: flags[name].value for name in _PLAIN if flags[name].present}
    if flags.version is not None:
        options["version"] = (
            "next" if flags.version == "next" else _number("version", flags.version)
        )
    if flags.batch_buckets:
        options["batch_buckets"] = [_number("batch_buckets", size) for size in flags.batch_buckets]
    import_tensorflow_alone()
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
        _check_target(flags)
        report = jax2tf.save(path, function, **options)
    print(report)


def _check_target(flags: absl.FlagValues) -> None:
    # This imports JAX, so it waits until the user's file has set JAX's environment variables.
    from .._xla import Target

    with checking_flags():
        Target(flags.min_tf_version, flags.platforms)


def _number(flag: str, text: str) -> int:
    if not (text.strip().isdecimal() and len(text) < 20):
        raise UsageError(f"--{flag} has {text!r:.80} where a whole number belongs.")
    return int(text)
