PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALL = $(1)/bin/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test lint check test-peers

demo: $(VENV)/.core
	rm -rf demo
	$(BIN)/python examples/demo.py demo

test: $(VENV)/.dev
	$(BIN)/python -m pytest -q -n 2

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint test

test-peers: $(VENV)/.dev .venv-peers/.installed
	$(BIN)/python -m pytest -q -m peers

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else "Rollbeam needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml constraints.txt | $(BIN)/python
	$(call INSTALL,$(VENV)) -c constraints.txt -e .
	touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(call INSTALL,$(VENV)) -c constraints.txt -e '.[dev]'
	touch $@ $(VENV)/.core

.venv-peers/.installed: tests/peers/requirements.txt
	$(PYTHON) -m venv .venv-peers
	$(call INSTALL,.venv-peers) -r tests/peers/requirements.txt
	touch $@
