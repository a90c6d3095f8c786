# Every target does its own set-up, into .venv. Only test-compiler and bench install libtpu.
BIN := .venv/bin
READY := .venv/ready
INSTALL := build/uv/bin/uv pip install --python $(BIN)/python --compile-bytecode -c constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadgroup

export TPU_SKIP_MDS_QUERY := 1
export VLLM_NO_USAGE_STATS := 1
export VLLM_HOST_IP := 127.0.0.1

.PHONY: setup demo test test-all test-compiler record lint bench

setup: $(READY)

demo: $(READY)
	$(BIN)/ironwood demo

test: $(READY)
	$(PYTEST) -m 'not thorough'

test-all: $(READY)
	$(PYTEST)

test-compiler: .venv/compiler-ready
	$(PYTEST) -m compiler --accept-hashes

record: $(READY)
	JAX_PLATFORMS=cpu VLLM_PLUGINS=ironwood $(BIN)/python -m tests.compile.record

bench: .venv/bench-ready
	$(BIN)/python -m benchmarks.kernels

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Compiling the bytecode now more than halves every start of vLLM.
$(READY): pyproject.toml constraints.txt | build/uv/bin/uv
	build/uv/bin/uv venv --allow-existing .venv
	$(INSTALL) -e '.[dev]'
	touch $@

.venv/compiler-ready: $(READY)
	$(INSTALL) -e '.[tpu,dev]'
	touch $@

.venv/bench-ready: $(READY)
	$(INSTALL) -e '.[tpu,dev,bench]'
	touch $@

# uv finds or fetches the Python that .python-version names, whichever one runs it.
build/uv/bin/uv:
	mkdir -p $(@D)
	if uv --version >/dev/null 2>&1; then ln -sf "$$(command -v uv)" $@; \
	else (cd / && python3 -m venv "$(CURDIR)/build/uv") && build/uv/bin/pip install --quiet uv; fi
