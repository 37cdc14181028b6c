# Each target sets up what it needs in .venv, from the versions in requirements.lock.
PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv

.PHONY: demo test lint bench reference lock

demo: .venv/.plain
	$(BIN)/streammetrics demo

test: .venv/.dev
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.dev
	$(UV) pip install --quiet --python $(BIN)/python --group bench --constraint requirements.lock
	$(BIN)/python -m benchmarks $(ONLY)

reference: .venv/.dev
	$(BIN)/python docs/reference.py

lock: $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --all-extras --group dev \
		--no-annotate --custom-compile-command "make lock" pyproject.toml -o requirements.lock

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.plain: pyproject.toml requirements.lock | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --constraint requirements.lock --editable .
	touch $@

.venv/.dev: export UV_COMPILE_BYTECODE ?= 1
.venv/.dev: pyproject.toml requirements.lock | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --requirement requirements.lock --editable .
	touch $@
