# Short names for CMake and pytest. Each target first installs what it lacks, and says what.
#
#   make run           build, then decode from a daemon and check the result
#   make test          the C tests, and the daemon's and the client's
#   make test-models   the tests that download PyTorch and a model
#   make test-vllm     the vLLM backend and connector, in real vLLM
#   make test-install  the packages and deploy/; installs HAProxy and Prometheus
#   make test-image    builds deploy/Dockerfile with buildah and runs it; needs root
#   make lint          formatters and linters
#   make bench         the load test, and every kernel beside its peers; rewrites docs/performance.md
#   make dist          a .deb, a tarball and the wheels in dist/, for every GPU architecture

BUILD ?= build
VENV ?= .venv
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=

PYTHON := $(VENV)/bin/python
PYTEST := $(PYTHON) -m pytest -q $(PYTEST_FLAGS)
RELEASE_ARCHS := 80;89;90;100;120

export ATTND_BIN := $(abspath $(BUILD)/attnd)
export ATTND_LIBRARY := $(abspath $(BUILD)/libattnd_kernels.so)
export PYTHONPATH := $(CURDIR)/clients/python/src
# Packages are compiled on first use, and tests start Python many times.
unexport PYTHONDONTWRITEBYTECODE
MAKEFLAGS += --no-print-directory

.PHONY: all configure run test test-models test-vllm test-install test-image lint bench dist clean

all: configure
	@cmake --build $(BUILD) --parallel $(JOBS)

configure:
	@scripts/packages build
	@cmake -B $(BUILD) -DATTND_CUDA_ARCHS="$$(scripts/gpu-archs)" $(CMAKE_FLAGS)

# After `make .venv/uv.installed` the rest arrive through uv, which unpacks PyTorch much faster.
$(VENV)/%.installed: requirements/*.txt
	@scripts/packages build
	@echo "Installing requirements/$*.txt into $(VENV)"
	@test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	@test -x $(VENV)/bin/uv && $(VENV)/bin/uv pip install --quiet --python $(PYTHON) -r requirements/$*.txt \
		|| $(PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile -r requirements/$*.txt
	@touch $@

run: configure $(VENV)/run.installed
	@cmake --build $(BUILD) --parallel $(JOBS) --target attnd
	@echo
	@$(PYTHON) examples/quickstart.py

test: all $(VENV)/test.installed
	ctest --test-dir $(BUILD) --parallel 2 --output-on-failure
	$(PYTEST) tests/daemon tests/client

test-models: all $(VENV)/models.installed
	$(PYTEST) tests/torch tests/models tests/bench

# vLLM itself comes without its dependencies: requirements/vllm.txt has those that a text model needs.
$(VENV)/vllm-wheel.installed: $(VENV)/vllm.installed
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-compile --no-deps 'vllm==0.35.*'
	@touch $@

test-vllm: all $(VENV)/vllm-wheel.installed
	$(PYTEST) tests/engine

test-install: all $(VENV)/install.installed
	@scripts/packages dist deploy
	$(PYTEST) tests/install tests/abi

test-image: $(VENV)/test.installed
	@scripts/packages image
	$(PYTEST) tests/image

lint: configure $(VENV)/lint.installed
	@scripts/packages lint
	PATH="$(abspath $(VENV))/bin:$$PATH" scripts/lint $(BUILD)

bench: all $(VENV)/vllm-wheel.installed
	@scripts/packages bench
	$(PYTHON) -m bench.serving --attnd $(ATTND_BIN) --json bench/results/serving.json
	$(PYTHON) -m bench.models --json bench/results/models.json
	! nvidia-smi -L 2>/dev/null || $(PYTHON) -m bench.engine --json bench/results/vllm.json
	$(PYTHON) -m bench.peers

dist: $(VENV)/install.installed
	@scripts/packages build dist
	cmake -B $(BUILD)-dist -DATTND_CUDA=REQUIRED -DATTND_CUDA_ARCHS="$(RELEASE_ARCHS)" -DATTND_TESTS=OFF $(CMAKE_FLAGS)
	cmake --build $(BUILD)-dist --parallel $(JOBS)
	cpack --config $(BUILD)-dist/CPackConfig.cmake -B $(BUILD)-dist/packages
	$(PYTHON) -m build --outdir dist clients/python
	scripts/wheel $(PYTHON) $(BUILD)-dist dist
	cp $(BUILD)-dist/packages/attnd*.deb $(BUILD)-dist/packages/attnd*.tar.gz dist/

clean:
	rm -rf $(BUILD) $(BUILD)-dist build-wheel dist
