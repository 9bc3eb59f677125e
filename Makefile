# Every target sets up what it needs. `make help` lists them.
PYTHON ?= python3
VERSIONS ?= 3.10 3.11 3.12 3.13 3.14
FOR ?= 3.12
ARCHIVE ?= build/gpu-check.tar.gz
BIN := .venv/bin
NATIVE := $(shell find native -type f) src/opscope/recording/probes/torch/probe_api.h
CPP := $(shell find native src tests -name '*.cpp' -o -name '*.c' -o -name '*.h')
EDITABLE := install --quiet --editable . -C cmake.define.OPSCOPE_WERROR=ON

export ORT_DISABLE_TELEMETRY := 1

.PHONY: help demo test test-long test-pythons test-versions test-install wheels lint format web bench soak field gpu-wheels gpu-check samples clean

help: ## List the targets
	@awk -F':.*## ' '/^[a-z-]+:.*## / {printf "%-14s %s\n", $$1, $$2}' Makefile

demo: .venv/.opscope .venv/.torch ## Profile a few training steps of resnet18
	@sh scripts/demo.sh $(BIN)

# Thousands of processes import opscope, and PYTHONDONTWRITEBYTECODE would have each compile it anew.
PYTEST := $(BIN)/python -m compileall -q src && $(BIN)/pytest --numprocesses 2 --dist loadfile

test: .venv/.opscope .venv/.dev .venv-mxnet/.opscope ## Run the tests
	$(PYTEST) -m 'not long'

test-long: .venv/.opscope .venv/.dev .venv-mxnet/.opscope ## Run the tests that record many whole programs, or wait for real hangs
	$(PYTEST) -m long

test-pythons: ## Run the core's tests on every other supported Python; VERSIONS=3.14 picks some
	sh scripts/test-pythons.sh $(PYTHON) $(VERSIONS)

test-versions: ## Run the PyTorch probe's tests on old versions of torch, and on the oldest and newest Python (6 GB each)
	sh scripts/test-versions.sh $(PYTHON) $(VERSIONS)

test-install: .venv/.dev ## Try a wheel, an sdist and a git install outside the checkout
	sh scripts/test-install.sh $(abspath $(BIN))/python

wheels: .venv/.wheels ## Build an sdist and manylinux wheels in dist/; VERSIONS=3.14 picks Pythons
	sh scripts/build-wheels.sh $(abspath $(BIN))/python dist $(VERSIONS)

lint: .venv/.opscope .venv/.dev ## Check style, types and the direction of imports
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(CPP)

format: .venv/.dev ## Format Python and C++
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	@$(BIN)/clang-format -i $(CPP)

web: ## Check the report page's source and rebuild its bundle (needs Node)
	cd web && npm ci && npm run check && npm run build

bench: .venv/.opscope .venv/.dev .venv-mxnet/.opscope ## Measure opscope beside its peers; ONLY=recording picks topics
	$(BIN)/python benchmarks/run.py $(ONLY)

soak: .venv/.opscope .venv/.dev ## Run the long tests of the recorder, and its Python modules under sanitizers
	$(BIN)/pytest soak --timeout 3600

field: .venv/.opscope .venv/.dev ## Record unchanged programs on other people's libraries; ONLY=trl picks some
	$(BIN)/python field/run.py $(ONLY)

gpu-wheels: ## Download what gpu-check needs without a network into build/gpu-wheels; FOR=3.12 picks the Python
	$(PYTHON) scripts/gpu_wheels.py $(or $(WHEELS),build/gpu-wheels) $(FOR)

gpu-check: $(if $(WHEELS),,.venv/.opscope .venv/.dev) ## Run all that needs an NVIDIA GPU; WHEELS=FOLDER uses no network, and PYTHON's torch
	$(if $(WHEELS),sh scripts/gpu-env.sh $(PYTHON) $(WHEELS) .venv-gpu)
	sh scripts/gpu-check.sh $(if $(WHEELS),.venv-gpu/bin,$(BIN))/python $(ARCHIVE) $(if $(ONLY),-k '$(ONLY)')

samples: .venv/.opscope .venv/.dev ## Run the manual's commands again, and put their output in its pages
	$(BIN)/python scripts/make_samples.py

clean: ## Remove the virtual environments and what was built
	rm -rf .venv .venv-* build dist

.venv/.created .venv-mxnet/.created:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade 'pip>=25.1'
	touch $@

.venv/.opscope: .venv/.created pyproject.toml $(NATIVE)
	$(BIN)/pip $(EDITABLE) -C build-dir=build/main
	touch $@

.venv/.torch: .venv/.created pyproject.toml
	$(BIN)/pip install --quiet --group torch
	touch $@

.venv/.wheels: .venv/.created pyproject.toml
	$(BIN)/pip install --quiet --group wheels
	touch $@

.venv/.dev: .venv/.torch
	$(BIN)/pip install --quiet --group dev
	touch $@

# MXNet needs a NumPy that is too old for the other frameworks, and which has no build for Python 3.12.
.venv-mxnet/.opscope: .venv-mxnet/.created pyproject.toml $(NATIVE)
	if $(@D)/bin/python -c 'import sys; sys.exit(sys.version_info >= (3, 12))'; then \
	  $(@D)/bin/pip $(EDITABLE) -C build-dir=build/mxnet --group mxnet; \
	else echo "MXNet's tests need Python 3.10 or 3.11, and will be skipped."; rm -f $(@D)/bin/python; fi
	touch $@
