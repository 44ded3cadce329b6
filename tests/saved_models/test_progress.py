"""A slow export shows its stages, and a quick one is silent."""

import io
import logging
import math
import threading

import jax.numpy as jnp
import pytest
import tensorflow as tf

import jax2tf
from jax2tf.saved_models import progress

STAGES = ["Running the examples in JAX", "Comparing it with JAX", "Publishing"]


class Stream(io.StringIO):
    def __init__(self, is_terminal):
        super().__init__()
        self.isatty, self.writes = lambda: is_terminal, threading.Semaphore(0)

    def write(self, text):
        self.writes.release()
        return super().write(text)


@pytest.fixture
def stderr(monkeypatch):
    """Makes every export a slow one, in a program that has not set logging up."""
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(progress._log, "hasHandlers", lambda: False)

    def replace(is_terminal):
        monkeypatch.setattr("sys.stderr", stream := Stream(is_terminal))
        return stream

    return replace


@pytest.mark.parametrize(("save", "is_terminal"), [("save", True), ("save_tflite", False)])
def test_a_slow_export_shows_its_stages(tmp_path, stderr, save, is_terminal):
    stream = stderr(is_terminal)
    getattr(jax2tf, save)(tmp_path / "model", jnp.sin, tf.TensorSpec([2]))
    text = stream.getvalue()
    assert sorted(STAGES, key=text.index) == STAGES
    assert text.endswith(" \r") if is_terminal else "\r" not in text


@pytest.mark.parametrize("is_terminal", [True, False])
def test_one_long_stage_is_shown_while_it_runs(stderr, monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_REMINDERS", 0.01)
    stream = stderr(is_terminal)
    with progress.showing_stages("model", "Tracing"):
        assert all(stream.writes.acquire(timeout=60) for _ in range(4))
    assert stream.getvalue().count("Tracing [") >= 2


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_quick_export_is_silent(stderr, monkeypatch, is_terminal):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", math.inf)
    stream = stderr(is_terminal)
    with progress.showing_stages("model", "Tracing"):
        progress.begin_stage("Publishing")
    assert not stream.getvalue()


def test_the_programs_own_logging_gets_the_stages_and_can_turn_them_off(caplog, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", stream := Stream(False))
    with progress.showing_stages("100%", "Tracing"):
        progress.begin_stage("Writing the model")
        with caplog.at_level(logging.WARNING, "jax2tf.progress"):
            progress.begin_stage("Publishing")
            progress.begin_stage("Writing the model")
    assert "Exporting 100%: Writing the model [" in caplog.text
    assert "Publishing" not in caplog.text + stream.getvalue()
