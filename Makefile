# Every target installs what it needs. docs/internals/contributing.md describes them.
PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# Many tests mostly wait, so more of them run at once than there are cores.
PYTEST := -m pytest --numprocesses 4 --dist worksteal
# The tests start hundreds of interpreters, which should not each compile the package again.
unexport PYTHONDONTWRITEBYTECODE
JOBS := $(shell nproc)
CPP := $(wildcard csrc/*/*.cpp tests/native/*.cpp)

.PHONY: example quick test test-long lint lint-python format benchmark soak mutants package wheels matrix ecosystem gpu aarch64 gvisor interpreter-tests

EXTENSION := pyproject.toml CMakeLists.txt $(wildcard csrc/*.cmake csrc/*/*)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.torch: | $(BIN)/python
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	touch $@

$(VENV)/.frontend: | $(BIN)/python
	$(BIN)/python -m pip install --quiet build
	touch $@

# The wheel is built from the sdist.
build/dist/.built: $(EXTENSION) $(shell find python -name '*.py' -o -name '*.pyi') | $(VENV)/.frontend
	rm -rf $(@D)
	$(BIN)/python -m build --outdir $(@D)
	touch $@

$(VENV)/.built: $(EXTENSION) $(VENV)/.torch
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# An extra's packages are read from the installed checkout, so that it is not built again.
LIST_EXTRA := import sys; from importlib.metadata import requires; \
  print(*(line.partition(";")[0] for line in requires("torch-shmpool") \
          if line.endswith(f"== \"{sys.argv[1]}\"")), sep="\n")
$(VENV)/.extra-%: $(VENV)/.built
	$(BIN)/python -c '$(LIST_EXTRA)' $* > $@.txt
	$(BIN)/python -m pip install --quiet --requirement $@.txt
	mv $@.txt $@

example: $(VENV)/.extra-example
	SHMPOOL=1 SHMPOOL_LOG=1 $(BIN)/python examples/train_photos.py

AREAS := $(wildcard tests/integration/*/) tests/unit/ tests/native/
AREA_FOLDER = $(or $(filter %/$(AREA)/,$(AREAS)),\
  $(error AREA=$(AREA) is none of: $(filter-out __pycache__,$(notdir $(AREAS:/=)))))
quick: lint-python $(VENV)/.extra-test
	$(BIN)/python $(PYTEST) $(if $(AREA),$(AREA_FOLDER),tests/unit tests/integration --one-in 7)

test: $(VENV)/.extra-test
	$(BIN)/python $(PYTEST)

test-long: $(VENV)/.extra-test
	$(BIN)/python $(PYTEST) -m long

lint: $(VENV)/.extra-lint
	$(BIN)/clang-format --dry-run --Werror $(CPP) csrc/*/*.h tests/native/*.h
	$(MAKE) --jobs $(JOBS) $(TIDY_UNITS:%=tidy-%) lint-python

lint-python: $(VENV)/.extra-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Most of clang-tidy's time goes into the headers, so it reads the sources in a few large units.
# With this name, its analyser looks into the files that a unit includes.
TIDY_UNITS := bindings core tests soak
tidy_bindings := $(wildcard csrc/interpreter/*.cpp csrc/codec/*.cpp csrc/bindings/*.cpp)
tidy_core := $(filter-out $(tidy_bindings),$(wildcard csrc/*/*.cpp))
tidy_soak := tests/native/soak.cpp tests/native/fate.cpp
tidy_tests := $(filter-out $(tidy_soak),$(wildcard tests/native/*.cpp))
tidy-%: $(VENV)/.extra-lint
	mkdir -p build/tidy
	printf '#include "../../%s"  // NOLINT\n' $(tidy_$*) > build/tidy/UnifiedSource-$*.cpp
	$(BIN)/clang-tidy --quiet --config-file $(dir $(firstword $(filter tests/%,$(tidy_$*)) ./)).clang-tidy \
	  build/tidy/UnifiedSource-$*.cpp -- -std=c++20 -Icsrc \
	  $$($(BIN)/python -m pybind11 --includes | sed 's/-I/-isystem /g')

format: $(VENV)/.extra-lint
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
	$(BIN)/clang-format -i $(CPP) csrc/*/*.h tests/native/*.h

benchmark: $(VENV)/.extra-benchmark
	$(BIN)/python benchmarks/run.py $(ARGS)

# It uses the torch that $(PYTHON) has, which suits that machine's GPU, or else the one in $(VENV).
HAS = $(PYTHON) -c 'import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, sys.argv[1:])))'
gpu: GPU_PYTHON = $(shell $(HAS) torch && echo $(PYTHON) || echo $(BIN)/python)
gpu:
	if $(HAS) torch; then \
	  $(HAS) shmpool pytest pytest_timeout || $(PYTHON) -m pip install --quiet . pytest pytest-timeout; \
	else $(MAKE) $(VENV)/.extra-test; fi
	$(GPU_PYTHON) -m pytest --quiet tests/integration/loaders/test_gpu.py
	$(GPU_PYTHON) benchmarks/gpu.py $(ARGS)

aarch64: $(VENV)/.extra-test $(VENV)/.extra-lint
	$(BIN)/python -m pytest tests/aarch64

# gVisor is a kernel of its own, with other rules for pipes and memory.
RUNSC ?= runsc
IN_GVISOR = $(RUNSC) --root=$(abspath build/runsc) --network=none --ignore-cgroups --rootless do
GVISOR_TESTS := loaders contents collates queues values backlogs task_pools address_space
gvisor: $(VENV)/.extra-test
	$(RUNSC) --version
	$(IN_GVISOR) $(BIN)/python -m pytest $(or $(ARGS),$(wildcard $(GVISOR_TESTS:%=tests/integration/*/test_%.py)))

# The interpreter's own tests of multiprocessing and concurrent.futures, with the pool on.
interpreter-tests: $(VENV)/.extra-test
	$(BIN)/python -m pytest --numprocesses 4 tests/interpreter

soak: $(VENV)/.extra-test
	$(BIN)/cmake -S tests/native -B build/native
	$(BIN)/cmake --build build/native --target soak --parallel $(JOBS)
	build/native/soak 10000 1500000 $(or $(SEED),1)

mutants: $(VENV)/.extra-test $(VENV)/.extra-lint
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile tests/mutants

package: build/dist/.built $(VENV)/.extra-test $(VENV)/.extra-package
	$(BIN)/python -m pytest tests/package/test_package.py $(ARGS)

MATRIX := py3.10-torch2.5.1 py3.12-torch2.11.0 py3.13-torch2.14.1 py3.14-torch2.10.0 py3.15-torch2.16.0
MICROMAMBA = $(or $(shell command -v micromamba),$(error This target needs micromamba on PATH))
CONDA = $(MICROMAMBA) create --quiet --yes --channel conda-forge pip
release = $(word $(1),$(subst -torch, ,$(subst py,,$(2))))

# conda-forge has CPU builds of torch, but not of these releases.
.envs/py3.12-torch2.11.0 .envs/py3.15-torch2.16.0: .envs/py%:
	$(CONDA) --prefix ./$@ python=$(call release,1,$*)
	$@/bin/python -m pip install --quiet torch==$(call release,2,$*)

.envs/py%:
	$(CONDA) --prefix ./$@ python=$(call release,1,$*) 'pytorch=$(call release,2,$*)=cpu*'
	chmod +x $@/lib/python*/site-packages/torch/bin/torch_shm_manager  # 2.14.1 ships without the bit

.envs/ecosystem:
	$(CONDA) --prefix ./$@ python=3.11 'pytorch=2.13.0=cpu*' 'torchvision=0.28.0=cpu*'

.PRECIOUS: .envs/py% .envs/wheel-% $(VENV)/.extra-%

matrix: test $(MATRIX:%=matrix-%)

matrix-%: .envs/%
	$</bin/python -m pip install --quiet '.[test]'
	$</bin/python $(PYTEST) tests/unit tests/integration

ecosystem: .envs/ecosystem
	$</bin/python -m pip install --quiet '.[test,ecosystem]'
	$</bin/python $(PYTEST) tests/ecosystem

# Wheels for any x86-64 Linux with glibc 2.28 or later. Like matrix, this needs micromamba.
WHEEL_PYTHONS ?= 3.10 3.11 3.12 3.13 3.14 3.15
WHEEL_CXX := $(abspath .envs/compilers)/bin/x86_64-conda-linux-gnu-g++

.envs/compilers:
	$(CONDA) --prefix ./$@ gxx_linux-64=14 sysroot_linux-64=2.28

.envs/wheel-%:
	$(CONDA) --prefix ./$@ python=$*

wheels: $(WHEEL_PYTHONS:%=wheel-%) $(VENV)/.extra-test
	$(BIN)/python -m pytest tests/package/test_wheels.py

wheel-%: .envs/wheel-% .envs/compilers $(VENV)/.extra-package
	rm -rf build/wheel-$* wheelhouse/*-cp$(subst .,,$*)-*.whl
	CXX='$(WHEEL_CXX)' $</bin/python -m pip wheel --quiet --no-deps --wheel-dir build/wheel-$* \
	  --config-settings cmake.define.SHMPOOL_PORTABLE=ON .
	PATH="$(abspath $(BIN)):$$PATH" auditwheel repair --plat manylinux_2_28_x86_64 --only-plat \
	  --wheel-dir wheelhouse build/wheel-$*/*.whl
