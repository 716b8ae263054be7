PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --no-compile --editable
# Uses all cores, unlike pip. Some packages ship files that do not compile.
COMPILE := $(BIN)/python -m compileall -qq -j 0 -x '/tests/' .venv/lib lightning_qn || true
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=worksteal

.PHONY: run check test lint benchmark

# Train. Pass overrides as: make run ARGS="optimizer=adam trainer.devices=2"
run: .venv/.installed
	$(BIN)/python train.py $(ARGS)

# Lint, type-check and run the tests. `check` leaves out the slow ones.
check: MARKERS := not slow
check test: lint
	$(BIN)/mypy & mypy_pid=$$!; \
	$(PYTEST) -m "$(MARKERS)" $(ARGS); pytest_status=$$?; \
	wait $$mypy_pid && exit $$pytest_status

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports

# All of them take about two hours. Select as: make benchmark ARGS="--device cuda linear compiling"
benchmark: .venv/.installed-benchmarks
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@$(COMPILE)
	touch $@

# The stem is an extra from pyproject.toml.
.venv/.installed-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[$*]"
	@$(COMPILE)
	touch $@ .venv/.installed
