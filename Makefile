PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Neighbouring tests share kernels, and worksteal keeps them in one process.
# The two processes fill two cores, so threads of the reference libraries would only spin.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist worksteal

.PHONY: demo test test-all lint docs wheel-check

demo: $(VENV)/.installed-demo
	$(BIN)/tensight demo --plot demo.png

test: $(VENV)/.installed-test
	$(PYTEST) -m "not exhaustive"

# What `make test` leaves out or has to skip: the long sweeps, and the tests that use PyTorch.
test-all: $(VENV)/.installed-test-all
	$(PYTEST) -m "exhaustive or torch"

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

docs: $(VENV)/.installed-docs
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning docs/reference build/docs

wheel-check: | $(BIN)/pip
	$(BIN)/python .ci/check_install.py

# Named after pip, which comes last, so that an interrupted setup is done again.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra: pip runs again only when pyproject.toml changes.
$(VENV)/.installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --editable ".[$*]"
	touch $@
