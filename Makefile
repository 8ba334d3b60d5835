# Each target makes its own environment. `make bench VENV=` uses the active one as it is.
PYTHON ?= python3
VENV ?= .venv
RUN = $(if $(VENV),$(VENV)/bin/python,$(PYTHON)) -m
needs = $(if $(VENV),$(VENV)/.has-$(1))

.PHONY: demo test test-all docs bench traffic lint

demo: $(call needs,core)
	$(RUN) jsoftmin demo

# The tests start many interpreters, and without bytecode each takes seconds to import JAX.
unexport PYTHONDONTWRITEBYTECODE
PYTEST = $(RUN) pytest -q -p no:benchmark -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test: ONLY = and not slow
test test-all: $(call needs,test)
	$(PYTEST) -m "not optimized $(ONLY)"
	$(PYTEST) -m "optimized $(ONLY)" --optimize

docs: $(call needs,docs)
	$(RUN) mkdocs build

bench: $(call needs,bench)
	$(RUN) benchmarks $(ARGS)

traffic: $(call needs,traffic)
	$(RUN) benchmarks.traffic $(ARGS)

lint: $(call needs,lint)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(if $(VENV),$(VENV)/bin/)lint-imports

$(VENV)/pyvenv.cfg:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-%: pyproject.toml | $(VENV)/pyvenv.cfg
	$(RUN) pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	@touch $@
