# Each target sets up what it needs in $(VENV). PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := runtime barrier checkpointing testing cli

.PHONY: demo test lint docs

demo: $(VENV)/.demo
	$(BIN)/muster demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest $(ARGS)

# mypy cannot see through an editable install, so it gets the installed layout, made of links.
lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/links/muster
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/links/muster/$$package; done
	cd build/links && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

$(VENV)/.%: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
