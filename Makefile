# Each target sets up what it needs in $(VENV). PYTHON must be 3.11 or newer.
PYTHON ?= python3
VENV ?= .venv
# Tests spend much of their time waiting for other processes.
WORKERS ?= 3
BIN := $(VENV)/bin
PACKAGES := runtime barrier checkpointing training launcher testing cli
SEARCH := JAX_PLATFORMS=cpu $(BIN)/python -m tests.checkpointing
# The tests of pure and self-contained code, which start no job.
QUICK := tests/barrier/test_texts.py $(addprefix tests/launcher/test_,protocol.py records.py) \
	tests/launcher/test_events.py tests/training/test_ladder.py \
	tests/runtime/test_hub.py tests/runtime/test_initialize.py tests/runtime/test_slices.py \
	$(addprefix tests/checkpointing/,base history layout peers/test_scale.py peers/test_transport.py \
		pytree/test_rotation.py save/test_pacing.py session/test_ending_table.py store/test_store.py) \
	tests/docs/test_errors.py tests/docs/test_reference.py

.PHONY: demo test quick soak lint docs reference pins

demo: $(VENV)/.demo
	$(BIN)/muster demo $(ARGS)

test: $(VENV)/.test
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder $(ARGS)

quick: $(VENV)/.test
	$(BIN)/pytest --quiet $(QUICK) $(ARGS)

# The long searches, of which `make test` runs a slice. They take hours.
soak: $(VENV)/.test
	MUSTER_TEST_SOAK=1 $(BIN)/pytest tests/checkpointing/save/test_faults.py \
		tests/checkpointing/store/test_takeover.py tests/runtime/test_collectives.py --timeout 3600 \
		-k 'every_phase or paused_before or longer_than_jaxs'
	MUSTER_TEST_SEEDS=25 $(BIN)/pytest --timeout 3600 tests/launcher/test_protocol.py \
		tests/launcher/test_routine.py
	JAX_PLATFORMS=cpu $(BIN)/python -m benchmarks.soak
	$(SEARCH).schedules --schedules 1000
	$(SEARCH).chaos --rounds 40
	$(SEARCH).adapters.orbax_suite
	$(SEARCH).adapters.differential 0 99
	$(SEARCH).interrupts
	$(SEARCH).interrupts --processes 2 --errors 1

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
