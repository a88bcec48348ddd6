# Each target sets up what it needs in $(VENV). PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
# Tests spend much of their time waiting for other processes.
WORKERS ?= 3
BIN := $(VENV)/bin
PACKAGES := runtime barrier checkpointing launcher testing cli

.PHONY: demo test lint docs reference pins

demo: $(VENV)/.demo
	$(BIN)/muster demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile $(ARGS)

lint: $(VENV)/.dev build/links
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd build/links && $(abspath $(BIN))/mypy --config-file ../../pyproject.toml
	$(BIN)/lint-imports

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

reference: $(VENV)/.test
	$(BIN)/python -m tools.reference

# Moves CI to the newest releases. It needs uv.
pins:
	uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-annotate \
		--custom-compile-command 'make pins' --constraints .ci/holds.txt \
		--extra dev setup.cfg --output-file .ci/pins.txt

# mypy cannot see through an editable install, so it gets its layout as links.
build/links:
	mkdir -p $@/muster
	for package in $(PACKAGES); do ln -s ../../../$$package $@/muster/$$package; done

$(VENV)/.%: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
