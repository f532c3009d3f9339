PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# uv installs torch several times as fast as pip does, but does not read pip's configuration.
INSTALL_pip := $(BIN)/pip install --quiet --no-compile
INSTALL_uv := $(BIN)/pip install --quiet uv && $(BIN)/uv pip install --quiet --python $(BIN)/python
INSTALLER ?= pip
# Packages are installed uncompiled, so without cached bytecode each process would take three times as long to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench test test-long benchmarks

bench: .venv/installed
	$(BIN)/accelerate launch --quiet bench.py $(ARGS)

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --num-workers 2
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-long: .venv/installed
	$(BIN)/pytest -m long

benchmarks: .venv/installed
	$(BIN)/pytest benchmarks $(ARGS)

.venv/installed: pyproject.toml .python-version
	$(if $(shell $(PYTHON) --version 2>/dev/null),,$(error $(PYTHON) was not found; install it, or set PYTHON to its path))
	$(PYTHON) -m venv --clear .venv
	$(INSTALL_$(INSTALLER)) --editable '.[dev]'
	touch $@
