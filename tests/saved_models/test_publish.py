"""Whatever happens to an export, its target is the whole old model or the whole new one."""

import concurrent.futures
import errno
import fcntl
import itertools
import os
import re
import resource
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import jax.numpy as jnp
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models.retarget import retarget
from jax2tf.saved_models.store.publishing import draft as _publish
from jax2tf.saved_models.store.publishing import in_place
from jax2tf.saved_models.store.publishing.draft import publishing, publishing_file
from jax2tf.saved_models.store.records import BATCHING_FILE, WARMUP_FILE, write_warmup
from jax2tf.saved_models.verify.replay import verify
from tests.support.saving import ROWS, X, assert_same, floats

FILES = ("saved_model.pb", "variables/variables.index")


def publish(path, text, version=None):
    with publishing(path, version) as draft:
        (draft.path / "variables").mkdir()
        for name in FILES:
            (draft.path / name).write_text(text)
    return draft.published


def contents(path):
    return {(path / name).read_text() for name in FILES}


@pytest.fixture
def bucket(monkeypatch):
    """A mount without locks or links, that neither flushes nor renames a folder."""

    def lacking(function, applies=lambda *_: True):
        def call(*args, **options):
            if applies(args[0]):
                raise OSError(errno.ENOTSUP, os.strerror(errno.ENOTSUP))
            return function(*args, **options)

        return call

    monkeypatch.setattr(fcntl, "flock", lacking(fcntl.flock))
    monkeypatch.setattr(os, "link", lacking(os.link))
    for name in ("fsync", "rename", "replace"):
        monkeypatch.setattr(os, name, lacking(getattr(os, name), os.path.isdir))
    monkeypatch.setattr(_publish, "_exchange", lambda *_: False)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def snapshot(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def fork(work):
    """Runs `work`, which may not use JAX or TensorFlow, in a child. Returns a wait for it."""
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        status = 1
        try:
            work()
            status = 0
        finally:
            os._exit(status)
    return lambda: os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die_at(step):
    """Kills this process just before its n-th call on the file system."""
    calls = itertools.count()

    def hook(event, _):
        is_step = event.startswith(("open", "os.mkdir", "os.r", "ctypes.dlsym"))
        if is_step and next(calls) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["exchange", "two renames", "version"])
def test_killed_at_every_step(tmp_path, monkeypatch, way):
    if way == "two renames":  # as on a network file system
        monkeypatch.setattr(_publish, "_exchange", lambda *_: False)
    version = "next" if way == "version" else None
    seen = set()
    for step in itertools.count():
        target = tmp_path / str(step) / "model"
        notes = publish(target, "old", version) / "variables/notes"
        notes.write_text("mine")
        status = fork(lambda: (die_at(step), publish(target, "new", version)))()  # noqa: B023
        if way == "two renames":  # the next export restores the old model, even if it fails
            with pytest.raises(ZeroDivisionError), publishing(target):
                raise ZeroDivisionError
        newest = max(target.glob("[0-9]")) if version else target
        assert contents(newest) in ({"old"}, {"new"})
        seen |= contents(newest)
        newest = publish(target, "next", version)
        assert not list(newest.parent.glob(".*")) and notes.read_text() == "mine"
        if status == 0:
            break
        assert status == -signal.SIGKILL
    assert step > 10 and seen == {"old", "new"}


KILLED = """
import os, signal, sys, jax.numpy as jnp, tensorflow as tf, jax2tf
write = tf.saved_model.save
tf.saved_model.save = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))
jax2tf.save(sys.argv[1], jnp.cos, [tf.TensorSpec([2])])
"""


@pytest.mark.slow
def test_a_killed_save_leaves_the_old_model(tmp_path):
    before = snapshot(jax2tf.save(tmp_path / "model", jnp.sin, [ROWS]).path)
    assert subprocess.run([sys.executable, "-c", KILLED, tmp_path / "model"]).returncode == -9
    assert snapshot(tmp_path / "model") == before and len(os.listdir(tmp_path)) == 2
    jax2tf.save(tmp_path / "model", jnp.sin, [ROWS])
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize("mount", [None, "bucket"])
@pytest.mark.parametrize("version", [None, "next"])
def test_racing_exports(tmp_path, request, version, mount):
    if mount:
        request.getfixturevalue(mount)

    def export(name):
        return lambda: [publish(tmp_path / "model", f"{name}{n}", version) for n in range(15)]

    assert [wait() for wait in [fork(export(name)) for name in "abc"]] == [0, 0, 0]
    models = list((tmp_path / "model").iterdir()) if version else list(tmp_path.iterdir())
    texts = [contents(model) for model in models]
    assert all(len(text) == 1 for text in texts)
    assert len(set.union(*texts)) == (45 if version else 1)


def test_two_saves_of_one_version_have_one_winner(tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        saves = [
            pool.submit(jax2tf.save, tmp_path, f, [ROWS], version=3) for f in (jnp.sin, jnp.cos)
        ]
    (error,) = filter(None, (save.exception() for save in saves))
    assert "version 3 already exists" in str(error)
    assert os.listdir(tmp_path) == ["3"] and verify(tmp_path / "3").examples == 2
    assert jax2tf.save(tmp_path, jnp.sin, [ROWS], version="next").path == tmp_path / "4"


def test_full_disk(tmp_path):
    publish(tmp_path / "model", "old")
    limits, kernel = resource.getrlimit(resource.RLIMIT_FSIZE), floats(4, 500_000)
    resource.setrlimit(resource.RLIMIT_FSIZE, (kernel.nbytes // 2, limits[1]))
    try:
        with pytest.raises(jax2tf.ModelError, match=r"cannot save to .*model.*File too large"):
            jax2tf.save(tmp_path / "model", lambda x: (x @ kernel).sum(1), [ROWS])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path / "model") == {"old"} and os.listdir(tmp_path) == ["model"]


def test_no_permission():
    folder = Path(tempfile.mkdtemp())
    publish(folder / "model", "old")
    folder.chmod(0o555)

    def as_a_user():
        if os.geteuid() == 0:  # who may write anywhere
            os.setuid(65534)
        with pytest.raises(jax2tf.ModelError, match=r"cannot save to .*Permission denied"):
            publish(folder / "model", "new")

    try:
        assert fork(as_a_user)() == 0
        assert contents(folder / "model") == {"old"}
    finally:
        folder.chmod(0o700)
        shutil.rmtree(folder)


@pytest.mark.parametrize(
    ("files", "target", "version", "message"),
    [
        (["model"], "model", None, "is a file"),
        (["model"], "model", 1, "Not a directory"),
        (["model/thesis.tex"], "model", None, r"not part of a SavedModel \(thesis.tex\)"),
        (["model/assets/photo.jpg"], "model", None, r"\(assets\)"),
        (["model/1/saved_model.pb"], "model", None, 'Pass version="next"'),
        (["model/saved_model.pb"], "model", 2, "is a SavedModel, but with version="),
        (["model/002/saved_model.pb"], "model", 2, "version 2 already exists"),
        ([], "model", True, "version must be"),
        ([], "", None, "path is empty"),
        ([], "gs://bucket/model", None, "is a URL"),
        ([], "model[1]", None, "square brackets"),
    ],
)
def test_other_files_are_never_replaced(tmp_path, monkeypatch, files, target, version, message):
    monkeypatch.chdir(tmp_path)
    for file in map(Path, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(jax2tf.ModelError, match=message):
        jax2tf.save(target, jnp.sin, [ROWS], version=version)
    assert snapshot(tmp_path) == before


def test_files_that_appear_during_the_export_are_kept(tmp_path):
    with pytest.raises(jax2tf.ModelError, match="notes"), publishing(tmp_path / "model"):
        (tmp_path / "model").mkdir()
        (tmp_path / "model" / "notes").touch()
    assert (tmp_path / "model" / "notes").exists()


def test_a_link_keeps_pointing_at_the_model(tmp_path):
    (tmp_path / "latest").symlink_to(publish(tmp_path / "model", "old"))
    publish(tmp_path / "latest", "new")
    assert (tmp_path / "latest").is_symlink() and contents(tmp_path / "model") == {"new"}


def test_odd_paths_and_who_may_read(tmp_path):
    path = tmp_path / "Größe 100% *? 模型" / "it's"
    kernel = floats(4, 8)
    assert jax2tf.save(f"{path}/", lambda x: x @ kernel, [ROWS]).path == path
    assert verify(f"{path}/").examples == 2 and tf.saved_model.load(path).variables
    mask = os.umask(0)
    os.umask(mask)
    assert all(file.stat().st_mode & 0o004 == 0o004 & ~mask for file in (path, *path.rglob("*")))


def test_a_file_is_replaced_only_on_success(tmp_path):
    file = tmp_path / "model.tflite"
    with publishing_file(file) as draft:
        draft.write_text("old")
    with pytest.raises(ZeroDivisionError), publishing_file(file) as draft:
        draft.write_text("new")
        raise ZeroDivisionError
    assert snapshot(tmp_path) == {file: b"old"}
    with pytest.raises(jax2tf.ModelError, match="is a folder"), publishing_file(tmp_path):
        pass


def test_a_private_folder_stays_private(tmp_path):
    (tmp_path / "model").mkdir(0o700)
    jax2tf.save(tmp_path / "model", jnp.sin, [ROWS])
    assert mode(tmp_path / "model") == 0o700


def test_permissions_are_kept_at_any_depth_and_a_draft_is_private(tmp_path):
    model, modes = publish(tmp_path / "model", "old"), {".": 0o750, "variables": 0o700}
    modes |= dict.fromkeys(FILES, 0o600)
    for name, bits in modes.items():
        (model / name).chmod(bits)
    publish(model, "new")
    assert {name: mode(model / name) for name in modes} == modes and contents(model) == {"new"}
    with publishing_file(model / FILES[0]) as draft:
        draft.write_text("newer")
        assert mode(draft.parent) == 0o700
    assert mode(model / FILES[0]) == 0o600


@pytest.mark.parametrize("mount", [None, "bucket"])
def test_the_users_files_outlive_the_model(tmp_path, request, mount):
    if mount:
        request.getfixturevalue(mount)
    model, outside = publish(tmp_path / "model", "old"), publish(tmp_path / "outside", "other")
    names = ["notes", "assets.extra/labels", "assets/photo", "variables/a/b", "saved_model.pbtxt"]
    for name in (*names, BATCHING_FILE, WARMUP_FILE):
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(name)
    (model / "empty").mkdir(0o710)
    links = {"folder": outside, "assets/relative": Path("photo"), "broken": Path("nowhere")}
    for name, destination in links.items():
        (model / name).symlink_to(destination)
    (model / "variables/variables.data-00001-of-00002").write_text("old")
    publish(model, "new")
    assert contents(model) == {"new"} and contents(outside) == {"other"}
    assert all((model / name).read_text() == name for name in (*names, BATCHING_FILE, WARMUP_FILE))
    assert {name: (model / name).readlink() for name in links} == links
    assert mode(model / "empty") == 0o710 and not list(model.glob("variables/*.data-*"))
    assert sorted(os.listdir(tmp_path)) == ["model", "outside"]


def test_a_file_that_comes_at_the_last_moment_is_kept(tmp_path, monkeypatch):
    model, exchange = publish(tmp_path / "model", "old"), _publish._exchange
    monkeypatch.setattr(
        _publish, "_exchange", lambda *both: (model / "late").touch() or exchange(*both)
    )
    publish(model, "new")
    assert (model / "late").exists() and contents(model) == {"new"}


def test_a_link_in_the_place_of_the_models_folder_is_refused(tmp_path):
    model = publish(tmp_path / "model", "old")
    (model / "variables").rename(tmp_path / "shared")
    (model / "variables").symlink_to(tmp_path / "shared")
    with pytest.raises(jax2tf.ModelError, match="variables' is not as jax2tf wrote it"):
        publish(model, "new")
    assert contents(model) == {"old"}


def test_save_on_a_bucket(tmp_path, bucket):
    for fn, version in ((jnp.sin, None), (jnp.cos, None), (jnp.sin, "next")):
        path = jax2tf.save(tmp_path / str(version), fn, [ROWS], version=version).path
        assert_same(tf.saved_model.load(path)(X), fn(X))


def test_a_second_save_does_not_delete_the_users_files(tmp_path):
    model = jax2tf.save(tmp_path / "model", jnp.sin, [ROWS], batch_buckets=[2]).path
    (model / "assets.extra/labels.txt").write_text("cat")
    (model / "link").symlink_to("assets.extra/labels.txt")
    retarget(model, model)
    jax2tf.save(model, jnp.cos, [ROWS])
    assert (model / "assets.extra/labels.txt").read_text() == "cat"
    assert (model / "link").is_symlink() and not (model / BATCHING_FILE).exists()
    (model / WARMUP_FILE).write_text("my own requests")
    before = snapshot(tmp_path)
    with pytest.raises(jax2tf.ModelError, match="warmup_requests' is not as jax2tf wrote it"):
        jax2tf.save(model, jnp.sin, [ROWS])
    assert snapshot(tmp_path) == before


def test_the_users_warmup_file_in_a_model_of_format_1_is_kept(tmp_path):
    model = shutil.copytree(Path(__file__).parent / "stored/format_1/tf", tmp_path / "model")
    write_warmup(model, [("serving_default", {"x": floats(1, 2)})])
    own = (model / WARMUP_FILE).read_bytes()
    assert (publish(model, "new") / WARMUP_FILE).read_bytes() == own


def test_a_retargeted_copy_is_as_private_as_its_source(tmp_path):
    model = shutil.copytree(Path(__file__).parent / "stored/format_2/tf", tmp_path / "model")
    private = [".", "variables", *FILES]
    for name in private:
        (model / name).chmod(0o700)
    retarget(model, tmp_path / "copy")
    assert not any((tmp_path / "copy" / name).stat().st_mode & 0o077 for name in private)


def test_models_from_elsewhere_leave_only_the_users_files(tmp_path):
    stored = Path(__file__).parent / "stored/format_1/tf"
    (tmp_path / "words.txt").write_text("a")
    module = tf.Module()
    module.words, module.weight = tf.saved_model.Asset(tmp_path / "words.txt"), tf.Variable(1.0)
    tf.saved_model.save(module, tmp_path / "plain")
    for model in (tmp_path / "plain", shutil.copytree(stored, tmp_path / "format_1")):
        (model / "assets").mkdir(exist_ok=True)
        (model / "assets/mine.txt").write_text("b")
        publish(model, "new")
        assert set(snapshot(model)) == {model / name for name in (*FILES, "assets/mine.txt")}


@pytest.mark.slow
def test_in_a_bucket_a_kill_leaves_no_mixture_and_the_next_save_works(
    tmp_path, bucket, monkeypatch
):
    monkeypatch.setattr(in_place, "_LEASE_SECONDS", 0.1)
    monkeypatch.setattr(in_place, "_WAIT_SECONDS", 1)
    seen = set()
    for step in itertools.count():
        target = publish(tmp_path / str(step) / "model", "old")
        (target / "notes").write_text("mine")
        status = fork(lambda: (die_at(step), publish(target, "new")))()  # noqa: B023
        whole = contents(target) if (target / FILES[0]).exists() else {"none"}
        assert len(whole) == 1
        seen |= whole
        lock = target.with_name(".jax2tf-lock-model")
        if lock.exists() and not lock.read_bytes():  # killed before it could sign the lock
            with pytest.raises(jax2tf.ModelError, match=f"delete '{lock}'"):
                publish(target, "next")
            lock.unlink()
        assert contents(publish(target, "next")) == {"next"}
        assert sorted(os.listdir(target)) == ["notes", "saved_model.pb", "variables"]
        if status == 0:
            break
    assert seen == {"old", "none", "new"}


def test_nothing_that_only_unix_has_is_imported():
    sources = Path(jax2tf.__file__).parent.rglob("*.py", recurse_symlinks=True)
    imports = re.compile(r"^(import|from) (fcntl|resource|pwd|grp|termios|posix)\b", re.MULTILINE)
    assert not [source for source in sources if imports.search(source.read_text("utf-8"))]
