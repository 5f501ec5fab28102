PYTHON ?= python3
VENV ?= .venv
EXTRAS ?= examples,test,lint,docs
BIN = $(VENV)/bin
PYTEST = $(BIN)/python -m pytest -q -n 2 --dist worksteal
# Short runs spend their time compiling, so they skip the code generator's optimisations.
UNOPTIMISED = XLA_FLAGS="--xla_backend_optimization_level=0 $(XLA_FLAGS)"
# A quick test that stalls prints its stack and fails.
BOUNDED = -o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true
GPU_TESTS = gibbs_exact hierarchies topics sequence_inference spatial_inference nested variational

.PHONY: setup demo test test-core test-slow examples docs lint bench gpu

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[$(EXTRAS)]'
	touch $@

demo: setup
	$(BIN)/python examples/galaxies.py

test: setup
	$(UNOPTIMISED) $(PYTEST) $(BOUNDED) -m 'not slow and not example' $(TESTS)

examples: setup
	$(UNOPTIMISED) $(PYTEST) $(BOUNDED) -m example $(TESTS)

docs: setup
	$(UNOPTIMISED) $(BIN)/sphinx-build -W -q -j 2 docs build/docs

test-core: setup
	$(PYTEST) -m core $(TESTS)

test-slow: setup
	$(PYTEST) -m slow $(TESTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python benchmarks/run.py $(BENCH)

# This installs nothing. $(PYTHON) needs JAX's build for the accelerator, NumPyro, Optax and pytest.
gpu:
	$(PYTHON) -c 'import jax; assert jax.default_backend() != "cpu", "JAX finds no accelerator"'
	$(PYTHON) -m pytest -q -m core $(GPU_TESTS:%=tests/test_%.py)
	PYTHONPATH=. $(PYTHON) benchmarks/run.py $(BENCH)
