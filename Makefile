PYTHON ?= python3
VENV ?= .venv
# Further requirements for pip, such as exact versions.
PINS ?=
BIN = $(VENV)/bin
PYTEST = $(CACHED) $(BIN)/python -m pytest -q -n 2 --dist worksteal
# Short runs spend their time compiling, so they skip the code generator's optimisations.
UNOPTIMISED = XLA_FLAGS="--xla_backend_optimization_level=0 $(XLA_FLAGS)"
# The tests share their compiled programs, with each other and with later runs.
JAX_COMPILATION_CACHE_DIR ?= $(CURDIR)/build/programs
CACHED = JAX_COMPILATION_CACHE_DIR=$(JAX_COMPILATION_CACHE_DIR) PYTHONHASHSEED=0 \
	JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0 NUMPYRO_BNP_CACHE=$(JAX_COMPILATION_CACHE_DIR)
# A quick test that stalls prints its stack and fails.
BOUNDED = -o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true

.PHONY: setup demo test test-reuse test-core test-slow examples doctest docs lint bench launches gpu

setup: $(addprefix $(VENV)/has-,examples test lint docs)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Each target installs only the extra that it needs.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$*]' $(PINS)
	touch $@

demo: $(VENV)/has-examples
	$(BIN)/python examples/penguins.py

test: $(VENV)/has-test
	$(UNOPTIMISED) $(PYTEST) $(BOUNDED) -m 'not slow and not example and not reuse' $(TESTS)

test-reuse: $(VENV)/has-test
	$(UNOPTIMISED) $(PYTEST) $(BOUNDED) -m 'reuse and not slow' $(TESTS)

examples: $(VENV)/has-test
	$(UNOPTIMISED) $(PYTEST) $(BOUNDED) -m example $(TESTS)

doctest: $(VENV)/has-test
	$(UNOPTIMISED) $(BIN)/python -m pytest -q $(BOUNDED) --doctest-modules numpyro_bnp

# With QUICK=1 the pages' chains are very short, so only their code is checked.
docs: $(VENV)/has-docs
	$(if $(QUICK),$(UNOPTIMISED)) $(BIN)/sphinx-build -W -q -j 2 $(if $(QUICK),-t quick) docs build/docs

# TESTS may hold only one of the two kinds. Status 5 says that pytest found none.
test-core: $(VENV)/has-test
	$(PYTEST) -m 'core and slow and optimised' $(TESTS) || [ $$? = 5 ]
	$(UNOPTIMISED) $(PYTEST) -m 'core and slow and not optimised' $(TESTS) || [ $$? = 5 ]

test-slow: $(VENV)/has-test
	$(PYTEST) -m slow $(TESTS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-examples
	$(BIN)/python benchmarks/run.py $(BENCH)

# This needs Python 3.12, and has an environment of its own, since it pins JAX.
PINNED_VENV ?= $(VENV)-launches
launches:
	$(MAKE) $(PINNED_VENV)/has-launches VENV=$(PINNED_VENV)
	$(PINNED_VENV)/bin/python benchmarks/launches.py $(LAUNCHES)

# This installs nothing. $(PYTHON) needs JAX's build for the accelerator, NumPyro, Optax and pytest.
gpu:
	$(PYTHON) benchmarks/accelerator.py $(GPU)
