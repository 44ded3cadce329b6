VENV ?= .venv
RUN := $(VENV)/bin/python
# TensorFlow would bury the output under notes on the CPU and on XLA.
export TF_CPP_MIN_LOG_LEVEL ?= 3

VERSION := $(shell cat .python-version)
HAS_VERSION := -c 'import sys; sys.exit("%d.%d" % sys.version_info[:2] != "$(VERSION)")' 2>/dev/null
# The default Python may be one that TensorFlow has no build for.
PYTHON ?= $(shell for name in python$(VERSION) python3; do \
	$$name $(HAS_VERSION) && echo $$name && break; done)
NO_PYTHON := jax2tf needs Python $(VERSION). Install it, or install uv (pipx install uv), which fetches it.

# Between them, these run every line that depends on the version of JAX or TensorFlow.
COMPAT_TESTS := $(shell cat .ci/compat-tests.txt)

.PHONY: demo test test-slow test-compat lint bench right-python

demo: $(VENV)/.examples
	$(RUN) -m examples.demo

# Thousands of tiny programs take longer to optimise than to run. The slow tests keep JAX's default.
test: $(VENV)/.test
	JAX_DISABLE_MOST_OPTIMIZATIONS=1 $(RUN) -m pytest -n 2 --dist worksteal $(ARGS)

test-slow: $(VENV)/.test
	$(RUN) -m pytest -n 2 --dist worksteal -m slow $(ARGS)

test-compat: $(VENV)/.test
	JAX2TF_REQUIRE_NNX=1 $(RUN) -m pytest -n 2 --dist worksteal -m "" $(COMPAT_TESTS) \
		--cov=jax2tf/_compat --cov-report=term-missing --cov-fail-under=100 $(ARGS)

lint: $(VENV)/.test
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(VENV)/bin/lint-imports

bench: $(VENV)/.bench
	$(RUN) -m benchmarks $(ARGS)

$(RUN):
	@if "$(PYTHON)" $(HAS_VERSION); then "$(PYTHON)" -m venv $(VENV); \
	elif command -v uv >/dev/null; then uv venv --quiet --seed --python $(VERSION) $(VENV); \
	else echo "$(NO_PYTHON)" >&2; exit 1; fi

right-python: | $(RUN)
	@$(RUN) $(HAS_VERSION) || { echo "$(VENV) is not on Python $(VERSION). Delete it, and run make again." >&2; exit 1; }

# A marker file for each extra that is installed.
$(VENV)/.%: setup.py | right-python
	$(RUN) -m pip install --quiet --editable ".[$*]"
	touch $@
