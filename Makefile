PYTHON ?= python3
DEVICE ?= cuda
BIN := .venv/bin
ENVIRONMENTS ?= /tmp/flowpop-versions-$(shell id -u)

.PHONY: demo test check docs wheel-check versions benchmarks gpu

demo: .venv/.package
	$(BIN)/flowpop demo --out demo --overwrite

# Where Python may not write bytecode, every test of a command would compile the package again.
test: .venv/.development
	$(BIN)/python -m compileall -q flowpop
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(if $(ALL),,-m 'not slow') $(ARGS)

check: .venv/.development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.development
	$(BIN)/python docs/tools/build.py

wheel-check: .venv/.development
	$(BIN)/python .ci/check_wheel.py

# $(1) is a Python version, and $(2) says which versions of the dependencies uv takes.
define check_versions
	micromamba create --yes --quiet --prefix $(ENVIRONMENTS)/$(2) --channel conda-forge python=$(1) uv
	$(ENVIRONMENTS)/$(2)/bin/uv pip install --quiet --python $(ENVIRONMENTS)/$(2) --upgrade \
		--resolution $(2) --editable '.[exports,waveforms,mpi]'
	$(ENVIRONMENTS)/$(2)/bin/python .ci/check_versions.py
endef

versions:
	$(call check_versions,3.11,lowest-direct)
	$(call check_versions,3.13,highest)

benchmarks: .venv/.development
	$(BIN)/python benchmarks/run.py $(ARGS)

GPU_TESTS := tests/likelihood tests/analysis tests/emulators tests/samplers tests/pastro -k 'not multinest'

# The benchmarks run even if a test fails, so that one short loan of a GPU shows everything.
gpu: .venv/.development
	JAX_PLATFORMS=cpu timeout 240 $(BIN)/pytest -n 8 --device $(DEVICE) $(GPU_TESTS); \
	tests=$$?; \
	JAX_PLATFORMS=cpu $(BIN)/python benchmarks/run.py --device $(DEVICE) models default_spins gwtc5_size && exit $$tests

.venv/.package: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check torch==2.13.0
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/.development: .venv/.package
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@
