PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-long lint

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/logifold run quickstart

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-long: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 -m long

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
