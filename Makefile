PYTHON ?= python3
BIN := .venv/bin
DEMO_SECONDS ?= 20
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadgroup --no-loadscope-reorder

.PHONY: setup demo check test test-long test-releases test-api test-nodes test-compose test-kubernetes test-pytorch test-fleet test-aarch64 chaos fuzz lint bench bench-search bench-gpu bench-models bench-scale

setup: .venv/.installed

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt hatchling editables
	$(BIN)/pip install --quiet --constraint constraints.txt --no-build-isolation --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/tunefleet tune matmul:m=512,n=512,k=512 --seconds $(DEMO_SECONDS) --no-reuse

check: lint
	tests/install-services
	$(PYTEST) -m "not slow" tests/acceptance/test_first_run.py tests/unit tests/integration tests/deployment $(PYTEST_ARGS)

test: setup
	tests/install-services
	$(PYTEST) -m "not long" $(PYTEST_ARGS)

test-long: setup
	tests/install-services
	$(PYTEST) -m long $(PYTEST_ARGS)

test-releases: setup
	tests/install-services
	$(BIN)/pytest tests/releases/check_releases.py $(PYTEST_ARGS)

test-api: setup
	tests/install-services
	API_EXAMPLES=$${API_EXAMPLES:-150} $(BIN)/pytest --capture=no tests/integration/test_generated_requests.py

# Needs only Docker, curl and Python.
test-compose:
	$(PYTHON) -m tests.deployment.check_compose $(COMPOSE_ARGS)

test-kubernetes: setup
	tests/install-services kubernetes
	$(BIN)/pytest tests/deployment/check_kubernetes.py

.venv-torch/.installed: constraints.txt
	$(PYTHON) -m venv .venv-torch
	.venv-torch/bin/pip install --quiet --constraint constraints.txt torch onnxscript
	touch $@

test-pytorch: setup .venv-torch/.installed
	$(BIN)/pytest tests/acceptance/check_pytorch.py

# It needs root, to make network namespaces.
test-fleet: setup
	tests/install-services
	$(BIN)/pytest --capture=no tests/fleet/check_fleet.py $(PYTEST_ARGS)

test-aarch64: setup
	tests/install-services
	tests/install-aarch64
	$(BIN)/pytest tests/acceptance/check_aarch64.py $(PYTEST_ARGS)

chaos: setup
	tests/install-services
	$(BIN)/pytest --capture=no tests/chaos/check_faults.py $(PYTEST_ARGS)

test-nodes: setup
	$(BIN)/python -m tests.nodes $(NODES_ARGS)

fuzz: setup
	$(BIN)/python -m tests.fuzz $(FUZZ_ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

# OpenVINO comes without its one other dependency, which sends telemetry.
.venv/.bench: .venv/.installed
	$(BIN)/pip install --quiet --constraint constraints.txt --no-build-isolation --editable '.[bench]'
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps openvino
	touch $@

bench: .venv/.bench
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

bench-search: setup
	$(BIN)/python -m benchmarks.search $(BENCH_ARGS)

bench-gpu: .venv/.bench .venv-torch/.installed
	$(BIN)/python -m benchmarks.gpu $(BENCH_ARGS)

.venv-torch/.exporters: .venv-torch/.installed
	.venv-torch/bin/pip install --quiet --constraint constraints.txt transformers onnxruntime-genai
	touch $@

bench-models: .venv/.bench .venv-torch/.exporters
	$(BIN)/python -m benchmarks.models $(BENCH_ARGS)

bench-scale: setup
	tests/install-services
	$(BIN)/python -m benchmarks.scale $(BENCH_ARGS)
