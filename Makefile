PYTHON ?= python3
VENV ?= .venv
# A narrower requirement for torch, such as TORCH=torch==2.14.1.
TORCH ?= torch
# SLOW=1 adds the slow tests.
SLOW ?=
# Tests often wait for servers and workers, so more run at once than there are cores.
JOBS ?= 3
BIN := $(VENV)/bin
# The peers have requirements of their own, so they get another environment.
PEERS := $(VENV)-bench
SERVERS := $(CURDIR)/.servers

.PHONY: demo test lint soak bench bench-all servers gpu-check gpu-wheels

demo: $(VENV)/installed-demo
	$(BIN)/python examples/demo.py $(if $(DATA),'$(DATA)') $(ARGS)

# Where Python may write no bytecode, each of the tests' processes would compile the source anew.
test: lint
	$(BIN)/python -m compileall -q asyncpipe adapters tests
	PATH="$(SERVERS)/minio/bin:$(SERVERS)/node_modules/.bin:$$PATH" $(BIN)/pytest \
		--numprocesses $(JOBS) --dist loadfile $(if $(SLOW),,-m 'not slow') $(ARGS)

soak: $(VENV)/installed-dev
	$(BIN)/python tests/support/soak.py $(ARGS)

# MinIO and Azurite, for the tests that are otherwise skipped. Needs micromamba and npm.
servers: .servers/minio/bin/minio .servers/node_modules/.bin/azurite-blob

.servers/minio/bin/minio:
	micromamba create --quiet --yes --prefix '$(SERVERS)/minio' --channel conda-forge minio-server

# Pinned, since the newest needs Node.js 22.
.servers/node_modules/.bin/azurite-blob:
	npm install --silent --no-audit --no-fund --prefix '$(SERVERS)' azurite@3.35.0

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench:
	$(MAKE) VENV=$(PEERS) $(PEERS)/installed-bench
	$(PEERS)/bin/python benchmarks/compare.py --chart docs/comparison.svg $(ARGS)

bench-all: bench
	for name in steadiness tuning good_guest object_stores readers drop_in ranks step_time \
		host_cost cpu_shares arrays columns random_access tokens packing; do \
		$(PEERS)/bin/python benchmarks/$$name.py || exit; \
	done
	$(PEERS)/bin/python benchmarks/gpu_check.py --parts training scaling dali-speed --gpu-optional

# It makes no environment: $(PYTHON) must have torch, and gpu-wheels gathers what else it may lack.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(if $(REPORT),--report '$(REPORT)') $(ARGS)

gpu-wheels:
	$(PYTHON) benchmarks/gpu_wheels.py $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet '$(TORCH)' --editable '.[$*]'
	@touch $@
