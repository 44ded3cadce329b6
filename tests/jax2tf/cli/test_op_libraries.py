"""Models with ops from outside TensorFlow: those of tensorflow-text, and a custom one."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_text as text

import jax2tf
from jax2tf.saved_models.retarget import retarget
from jax2tf.saved_models.store import op_libraries
from jax2tf.saved_models.store.inspect import inspect
from tests.support import fresh_commands
from tests.support.serving import (
    JAX2TF,
    edited_graph,
    save_signatures,
    serving_process,
    signature,
    spec,
)

SOURCE = Path(fresh_commands.__file__).with_name("custom_op.cc")


def count_words(sentences):
    return text.WhitespaceTokenizer().tokenize(sentences).row_lengths()


def double(x):
    return x * 2


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    base, inputs = tmp_path_factory.mktemp("words"), [spec([None], "string")]
    return jax2tf.save(
        base, double, inputs, preprocess=count_words, version=1, min_tf_version="2.15"
    )


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("library") / "custom_op.so"
    flags = [f"-I{tf.sysconfig.get_include()}", *tf.sysconfig.get_link_flags()]
    subprocess.run(["c++", "-shared", "-fPIC", SOURCE, "-o", path, *flags], check=True)
    return path


@pytest.fixture(scope="module")
def custom(library, tmp_path_factory):
    pass_on = tf.load_op_library(str(library)).pass_on
    before = lambda x: tf.ensure_shape(pass_on(x), [None])
    base = tmp_path_factory.mktemp("custom")
    return jax2tf.save(base, double, [spec([None])], preprocess=before, version=1)


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    """Written by plain TensorFlow, with an op that TF Serving's tensorflow-text is too old for."""
    bits = signature(lambda x: {"y": text.utf8_binarize(x)}, x=spec([None], "string"))
    return save_signatures(tmp_path_factory.mktemp("foreign"), bits)


def with_op(source, copy, op):
    """A copy of the model whose text op is renamed."""
    with edited_graph(shutil.copytree(source, copy)) as graph:
        for function in graph.graph_def.library.function:
            for node in function.node_def:
                if node.op in op_libraries.TEXT.ops:
                    node.op = op
    return copy


@pytest.fixture(scope="module")
def fresh(words, custom, foreign, library, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fresh")
    (folder / "my_ops.py").write_text(f"import tensorflow as tf; tf.load_op_library('{library}')")
    return fresh_commands.run_all(
        {
            "text": ["verify", words.path],
            "text, named": ["verify", words.path, "--op_library=tensorflow_text"],
            "foreign": ["bench", foreign, "--seconds=0"],
            "file": ["verify", custom.path, f"--op_library={library}"],
            "module": ["bench", custom.path, "--seconds=0", "--op_library=my_ops"],
            "script": ["inspect", custom.path, f"--op_library={folder / 'my_ops.py'}"],
            "described": ["inspect", custom.path, "--json"],
            "missing": ["verify", custom.path],
            "other library": ["inspect", custom.path, "--op_library=tensorflow_text"],
            "named like a module": ["bench", with_op(foreign, folder / "renamed", "this")],
        },
        folder,
    )


@pytest.mark.slow
@pytest.mark.parametrize("case", ["text", "text, named", "foreign", "file", "module", "script"])
def test_commands_load_the_library_but_not_jax(fresh, case):
    code, output, modules = fresh[case]
    assert code == 0, output
    assert "jax" not in modules and "keras" not in modules


@pytest.mark.parametrize("case", ["missing", "other library"])
def test_an_unknown_op_is_one_short_error(fresh, case):
    code, output, _ = fresh[case]
    assert code == 1 and output.count("\n") == 1
    assert "the op PassOn" in output and "--op_library=FILE.so" in output


def test_a_model_cannot_name_a_module(fresh):
    code, output, modules = fresh["named like a module"]
    assert code == 1 and "the op this" in output and "this" not in modules


def test_a_tokenizer_and_a_custom_op_are_served(words, custom, library, tmp_path):
    entries = [
        f'config {{ name: "{name}" base_path: "{model.path.parent}" model_platform: "tensorflow" }}'
        for name, model in {"words": words, "custom": custom}.items()
    ]
    (tmp_path / "config").write_text(f"model_config_list {{ {' '.join(entries)} }}")
    flags = [f"--model_config_file={tmp_path / 'config'}", f"--op_library={library}"]
    with serving_process([*JAX2TF, "serve", *flags]) as (client, _):

        def predict(name, inputs):
            body = json.dumps({"inputs": inputs})
            return json.loads(client.http(f"/v1/models/{name}:predict", body)[1])["outputs"]

        assert predict("words", ["one two three", "", "né là"]) == [6, 0, 4]
        assert predict("custom", [1, 2]) == [2, 4]


def test_the_report_says_what_a_server_needs(words, custom, foreign, fresh):
    assert (words.op_libraries, words.custom_ops) == (["tensorflow-text"], [])
    assert words.min_tf_version == "2.15" and not words.warnings
    assert "'text' extra" in str(words) and "TF Serving has the ops" in str(words)
    assert "serving:2.19" in words.commands["docker"]

    assert (custom.op_libraries, custom.custom_ops) == ([], ["PassOn"])
    assert custom.min_tf_version == "2.18"
    assert json.loads(fresh["described"].text)["custom_ops"] == ["PassOn"]
    assert "my_ops.py" in fresh["script"].text and "YOUR_LIBRARY" not in fresh["script"].text

    for report, op in [(custom, "PassOn"), (inspect(foreign), "TFText>Utf8Binarize")]:
        assert "docker" not in report.commands and f"lacks the op {op}" in report.warnings[0]
        assert "TF Serving has the ops" not in str(report)


def test_retarget_and_load(custom, foreign, tmp_path):
    assert retarget(custom.path, tmp_path / "old", min_tf_version="2.15").examples
    np.testing.assert_array_equal(jax2tf.load(custom.path)(np.float32([1, 2])), [2, 4])
    with pytest.raises(jax2tf.ModelError, match=r"the op Unheard.*tf\.load_op_library"):
        jax2tf.load(with_op(foreign, tmp_path / "renamed", "Unheard"))


def test_a_server_needs_no_op_that_its_signatures_never_reach(cli, tmp_path):
    unserved = tf.function(count_words, [spec([None], "string")], autograph=False)
    twice = signature(lambda x: {"y": double(x)}, x=spec([None]))
    source = save_signatures(tmp_path / "source", twice, unserved=unserved)
    assert cli("bench", with_op(source, tmp_path / "m", "Unheard"), "--seconds=0").code == 0
    with pytest.raises(jax2tf.ModelError, match="the op Unheard"):
        jax2tf.load(tmp_path / "m")


def test_the_table_has_every_op_of_the_installed_tensorflow_text():
    files = Path(text.__file__).parent.glob(op_libraries.TEXT.files)
    wrappers = [vars(tf.load_op_library(str(file))) for file in files]
    count = sum(name.endswith("_eager_fallback") for module in wrappers for name in module)
    assert len({tf.Graph().op_def_for_type(op).name for op in op_libraries.TEXT.ops}) == count


def test_a_missing_extra_is_named(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_text", None)
    code, _, err = cli("verify", "model", "--op_library=tensorflow_text")
    assert code == 1 and 'pip install ".[text]"' in err


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent.so", "no such file"),
        ("empty.so", "does not load"),
        ("absent_module", "no module 'absent_module'"),
        ("some/folder", "neither"),
    ],
)
def test_a_wrong_flag(cli, name, cause):
    Path("empty.so").touch()
    code, _, err = cli("verify", "model", f"--op_library={name}")
    assert code == 2 and cause in err
