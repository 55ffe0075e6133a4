PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-slow test-systems test-platforms test-platforms-slow lint bench lab clean
.PRECIOUS: $(VENV)/has-%

demo: $(VENV)/has-samples
	$(BIN)/python samples/app_matmul.py

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow and not systems" $(ARGS)

test-slow: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "slow and not systems" $(ARGS)

test-systems: $(VENV)/has-systems
	$(BIN)/python -m pytest -q -m systems $(ARGS)

test-platforms: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup tests/platforms -m "not slow" $(ARGS)

test-platforms-slow: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup tests/platforms -m slow $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/run.py $(ARGS)

lab: $(VENV)/has-lab
	$(BIN)/python benchmarks/lab.py $(ARGS)

clean:
	rm -rf $(VENV) build *.egg-info

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV) || { echo "On Debian: sudo apt install python3-venv"; exit 1; }
	$(BIN)/python -m pip install --quiet --upgrade pip

# Installs the project with one extra.
$(VENV)/has-%: setup.cfg | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
