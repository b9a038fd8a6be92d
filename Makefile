PYTHON ?= python$(shell cat .python-version)
LOWEST_PYTHON ?= python3.13
VENV ?= .venv
LOWEST_VENV ?= $(VENV)-lowest
RESOLUTION ?= highest
BIN := $(VENV)/bin

# The `minatar` and `rlds` extras pin older releases of JAX, Gymnasium and NumPy. The tests with
# those markers run in a second environment, and all others on the latest releases.
PINNED_VENV := $(VENV)-pinned
PINNED_MARKERS := (minatar or rlds)
PYTEST_FLAGS := --numprocesses=2 --dist=loadfile --no-loadscope-reorder
INSTALL := $(BIN)/uv pip install --quiet --upgrade --resolution=$(RESOLUTION)

# The tests start many processes, which would each compile the same modules.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-lowest test-slurm lint docs

demo: $(VENV)/installed-gym
	$(BIN)/python -m experiments.demo

test: $(VENV)/installed-dev $(PINNED_VENV)/installed
	$(BIN)/pytest $(PYTEST_FLAGS) -m "not long and not $(PINNED_MARKERS)"
	$(PINNED_VENV)/bin/pytest $(PYTEST_FLAGS) -m "not long and $(PINNED_MARKERS)"

# Exit status 5 means that no test has these markers.
test-long: $(VENV)/installed-dev $(PINNED_VENV)/installed
	$(BIN)/pytest --numprocesses=2 -m "long and not $(PINNED_MARKERS)"
	$(PINNED_VENV)/bin/pytest --numprocesses=2 -m "long and $(PINNED_MARKERS)" || [ $$? = 5 ]

# Runs the tests on the oldest supported Python, with the lower bounds of setup.py.
test-lowest:
	REM_TSRL_TEST_LOWEST=1 $(MAKE) test PYTHON=$(LOWEST_PYTHON) VENV=$(LOWEST_VENV) RESOLUTION=lowest-direct

test-slurm: $(VENV)/installed-dev
	tests/launch/cluster.sh $(BIN)/pytest tests/launch/test_slurm.py

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/installed-dev
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs build/docs

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv

$(VENV)/installed-%: setup.py | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python --editable '.[$*]'
	touch $@

$(PINNED_VENV)/installed: setup.py | $(VENV)/installed-dev
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(PINNED_VENV)
	$(INSTALL) --python $(PINNED_VENV)/bin/python --editable '.[all,dev]'
	touch $@
