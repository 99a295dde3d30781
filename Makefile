# Each target sets up what it needs in $(VENV). Python 3.11 or later and make are all that a machine must have.
PYTHON ?= python3
VENV ?= .venv
FUZZ_CASES ?= 100000
BIN := $(VENV)/bin
# pip compiles what it installs, but not an editable package, and Python may be told not to at its first import.
BYTECODE := $(BIN)/python -m compileall -q opruntime
# Where the tests for other releases and platforms keep what they install and compile
OTHERS ?= build
ELSEWHERE := -p tests.platforms.elsewhere
EMULATED ?= --one-case tests/platforms tests/codegen tests/formats/test_export.py tests/training/test_checkpoint.py

.PHONY: help demo test test-lowest test-avx512 test-arm test-windows lint format bench check-models fuzz catalogue

help:  ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1:/p' Makefile | awk -F: '{ printf "make %-14s%s\n", $$1, $$2 }'

demo: $(VENV)/.installed  ## Run a model, then its gradient graph, checked numerically
	$(BIN)/python graphs/demo.py

test: $(VENV)/.installed-test  ## Run the tests
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-lowest: $(BIN)/uv  ## Run the tests with the oldest release of each dependency that is allowed
	$(BIN)/uv venv --quiet --allow-existing --seed --python $(BIN)/python $(OTHERS)/lowest
	$(BIN)/uv pip compile --quiet --resolution lowest-direct --only-binary :all: --extra image --no-deps pyproject.toml > $(OTHERS)/lowest/floors.txt
	$(BIN)/uv pip install --quiet --python $(OTHERS)/lowest --requirements $(OTHERS)/lowest/floors.txt --editable '.[test]'
	$(OTHERS)/lowest/bin/python -m pytest -n 2 $(ELSEWHERE) $(ARGS)

test-avx512: $(VENV)/.installed-test  ## Run the tests on AVX-512's kernels, split up for AVX2; ARGS=--vnni adds VNNI
	OPRUNTIME_CACHE_DIR=$(abspath $(OTHERS))/avx512 $(BIN)/python -m pytest -n 2 -p tests.platforms.wide_vectors -k "not avx2" $(ARGS)

test-arm: $(BIN)/uv  ## Run a case of each kernel's tests on AArch64, under qemu; needs Debian and micromamba
	PATH="$(abspath $(BIN)):$$PATH" tests/platforms/emulate.sh arm $(OTHERS)/arm $(ELSEWHERE) -k "not avx2" $(EMULATED)

test-windows: $(BIN)/uv  ## The same on Windows, under Wine
	PATH="$(abspath $(BIN)):$$PATH" tests/platforms/emulate.sh windows $(OTHERS)/windows $(ELSEWHERE) -k "not avx2" $(EMULATED)

lint: $(VENV)/.installed-test  ## Check style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.installed-test  ## Format the code
	$(BIN)/ruff format .

bench: $(VENV)/.installed-bench  ## Time opruntime against its peers; downloads PyTorch, OpenVINO and models
	$(BIN)/python -m benchmarks $(ARGS)

check-models: $(VENV)/.installed-bench  ## Hold real models to ONNX Runtime, and their gradients to PyTorch
	$(BIN)/python -m benchmarks.agreement
	$(BIN)/python -m benchmarks.converted_agreement
	$(BIN)/python -m benchmarks.decoder_agreement
	$(BIN)/python -m benchmarks.clients
	$(BIN)/python -m benchmarks.gradient_agreement

fuzz: $(VENV)/.installed-test  ## Run the seeded random tests at length, in subprocesses
	$(BIN)/python -m tests.formats.test_mutations --cases $(FUZZ_CASES) --jobs 2
	$(BIN)/python -m tests.codegen.random_graphs --cases $(FUZZ_CASES)

catalogue: $(VENV)/.installed  ## Regenerate schemas/operators.*, the operator index and the stub from the registry
	$(BIN)/python -m opruntime.tools.catalogue schemas
	$(BIN)/python -m opruntime.tools.operator_index
	$(BIN)/python -m opruntime.tools.operator_stub

# pip comes last into a new environment, so one that failed half way is made again.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: set PYTHON=")'
	$(PYTHON) -m venv $(VENV)

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/python -m pip install --quiet uv

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	$(BYTECODE)
	@touch $@

$(VENV)/.installed-test: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[test]'
	$(BYTECODE)
	@touch $(VENV)/.installed $@

# OpenVINO reports usage over the network unless its telemetry package is absent.
$(VENV)/.installed-bench: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --editable '.[bench]'
	$(BIN)/python -m pip uninstall --quiet --yes openvino-telemetry
	$(BYTECODE)
	@touch $(VENV)/.installed $(VENV)/.installed-test $@
