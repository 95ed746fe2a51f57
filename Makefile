PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# A second environment, with the newest jax, for the benchmarks: make race NEWEST=.venv313
ALSO = $(if $(NEWEST),--newest $(abspath $(NEWEST))/bin/python)
DEBIAN_PACKAGES = iproute2 util-linux dataset-fashion-mnist fortunes openmpi-bin slurm-wlm munge chromium

.PHONY: demo test test-slow lint bench bench-compressors bench-trainer bench-faults bench-monitor \
	bench-tuners bench-breadth gpu race quality system-packages

demo: $(VENV)/.base
	$(BIN)/jaxdist demo

test: $(VENV)/.test
	$(BIN)/pytest -n 2 -m "not slow"

test-slow: $(VENV)/.dev system-packages
	$(BIN)/pytest -n 2 -m slow

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.dev system-packages
	$(BIN)/python -m benchmarks.steps $(ALSO)

bench-compressors: $(VENV)/.dev system-packages
	$(BIN)/python -m benchmarks.steps --methods
	taskset -c 0 $(BIN)/python -m benchmarks.codecs

bench-breadth: $(VENV)/.dev
	$(BIN)/python -m benchmarks.breadth

bench-trainer: $(VENV)/.test
	taskset -c 0 $(BIN)/python -m benchmarks.trainer

# For a machine whose own Python has jax, PyTorch and this package with its test extra, for GPUs.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE = false
gpu:
	JAXDIST_TEST_ON_ACCELERATORS=1 $(PYTHON) -m pytest tests/test_accelerator.py
	$(PYTHON) -m benchmarks.codecs

race: $(VENV)/.dev system-packages
	$(BIN)/python -m benchmarks.race $(ALSO)

bench-faults: $(VENV)/.dev
	$(BIN)/python -m benchmarks.saving
	$(BIN)/python -m benchmarks.faults

bench-monitor: $(VENV)/.dev system-packages
	$(BIN)/python -m benchmarks.monitoring

bench-tuners: $(VENV)/.dev system-packages
	$(BIN)/python -m benchmarks.tuning

quality: $(VENV)/.base system-packages
	$(BIN)/python -m benchmarks.quality

system-packages:
	@dpkg -s $(DEBIAN_PACKAGES) >/dev/null 2>&1 || { \
		sudo=$$([ $$(id -u) = 0 ] || echo sudo); \
		$$sudo apt-get update -qq && $$sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $(DEBIAN_PACKAGES); }

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.test: $(VENV)/.base
	$(BIN)/pip install -q -e '.[test]'
	touch $@

# PyTorch is the peer in benchmarks and tests, and never a dependency of the library.
$(VENV)/.dev: $(VENV)/.test
	$(BIN)/pip install -q torch==2.13.0 -e '.[dev]'
	touch $@
