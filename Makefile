PYTHON ?= python3
BIN := .venv/bin
LOWEST ?= .venv-lowest

.PHONY: demo docs gpu reference test test-long test-lowest test-unit lint

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# Every dependency at exactly its lower bound, beside Hydra.
$(LOWEST)/installed: pyproject.toml tests/lowest.py
	$(PYTHON) -m venv $(LOWEST)
	$(PYTHON) tests/lowest.py > $(LOWEST)/requirements.txt
	$(LOWEST)/bin/pip install --quiet --no-compile --requirement $(LOWEST)/requirements.txt --editable .
	touch $@

demo: .venv/installed
	$(BIN)/logifold run demo

docs: .venv/installed-dev
	$(BIN)/mkdocs build --strict

reference: .venv/installed-dev
	$(BIN)/python -m docs.theme.reference

gpu: .venv/installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'There is no CUDA device.')"
	$(BIN)/pytest tests/test_cuda.py
	$(BIN)/python -m experiments.speed gpu

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-unit: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not integration and not long"

test-long: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 -m long
	$(MAKE) test-lowest

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/pytest --numprocesses 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
