# ONNX Runtime and h5py have no wheels for Python 3.15 yet, so .python-version names 3.14.
PYTHON ?= $(or $(shell command -v python$$(cat .python-version)),python3)
BIN := .venv/bin

.PHONY: demo graphs test
demo: .venv/runtime
	$(BIN)/fidnet demo --overwrite

graphs: .venv/installed
	$(BIN)/python -m fidnet_export.pipeline_graphs

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.venv/runtime: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed: setup.cfg pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[train,export,dev]'
	touch $@
