PYTHON ?= python3
VENV ?= .venv
# A narrower requirement for torch, such as TORCH=torch==2.13.0.
TORCH ?= torch
BIN := $(VENV)/bin

.PHONY: demo test lint bench

demo: $(VENV)/installed-demo
	$(BIN)/python examples/demo.py $(if $(DATA),'$(DATA)') $(ARGS)

test: lint
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-bench
	$(BIN)/python benchmarks/tar_shards.py
	$(BIN)/python benchmarks/good_guest.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[$*]'
	@touch $@
