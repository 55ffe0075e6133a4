PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Installs the system packages that are missing, and PoCL if the CPU has no sound driver.
SET_UP = @$(BIN)/python node/packages.py --driver
# Tests that need one of these are skipped where it cannot be installed.
FOR_TESTS = --optional hostname iproute2 oclgrind openssh-client util-linux $(FOR_C_PROGRAMS)
FOR_C_PROGRAMS = gcc libc6-dev ocl-icd-opencl-dev opencl-c-headers
FOR_PLATFORMS = mmdebstrap mount util-linux
C_LINT = $(CC) -std=gnu11 -O2 -shared -fPIC -pthread -Wall -Wextra -Wshadow -Werror -Wl,-z,defs -o /dev/null
SANITIZERS = -g -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer

.PHONY: demo test test-slow test-asan test-systems test-platforms test-platforms-slow lint bench lab clean system-packages
.PHONY: proof proof-quick
.PRECIOUS: $(VENV)/has-%

demo: $(VENV)/has-samples
	$(SET_UP)
	$(BIN)/python samples/app_matmul.py

test: $(VENV)/has-test
	$(SET_UP) $(FOR_TESTS)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow and not systems" $(ARGS)

test-slow: $(VENV)/has-test
	$(SET_UP) $(FOR_TESTS)
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "slow and not systems" $(ARGS)

test-asan: $(VENV)/has-test
	$(SET_UP) $(FOR_C_PROGRAMS)
	CLSPAN_TEST_CFLAGS="$(SANITIZERS)" $(BIN)/python -m pytest -q -n 2 --dist loadfile tests/driver $(ARGS)

test-systems: $(VENV)/has-systems
	$(SET_UP) $(FOR_TESTS)
	$(BIN)/python -m pytest -q -m systems $(ARGS)

test-platforms: $(VENV)/has-test
	$(SET_UP) $(FOR_PLATFORMS)
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup tests/platforms -m "not slow" $(ARGS)

test-platforms-slow: $(VENV)/has-test
	$(SET_UP) $(FOR_PLATFORMS) openssh-client
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup tests/platforms -m slow $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@$(BIN)/python node/packages.py gcc libc6-dev
	$(C_LINT) driver/*.c -ldl
	$(C_LINT) driver/loaders/*.c -ldl

proof: $(VENV)/has-proof
	$(SET_UP) gcc libc6-dev ocl-icd-libopencl1
	$(BIN)/python -m proof $(ARGS)

proof-quick:
	$(MAKE) proof ARGS="--quick $(ARGS)"

bench: $(VENV)/has-bench
	$(SET_UP) --optional gcc libc6-dev ocl-icd-opencl-dev
	$(BIN)/python benchmarks/run.py $(ARGS)

lab: $(VENV)/has-lab
	$(SET_UP) iproute2 util-linux
	$(BIN)/python benchmarks/lab.py $(ARGS)

clean:
	rm -rf $(VENV) build *.egg-info

# node/packages.py needs a Python, so that one package is installed here.
system-packages:
	@command -v $(PYTHON) >/dev/null || { \
	    [ $(PYTHON) = python3 ] && echo "clspan: installing python3-venv" && \
	    $$([ $$(id -u) = 0 ] || echo sudo) sh -c 'apt-get -qq update; \
	        DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends python3-venv' >/dev/null; \
	} || { echo "clspan: there is no $(PYTHON). Install Python 3.9 or later, and try again"; exit 1; }
	@$(PYTHON) node/packages.py

$(BIN)/pip: | system-packages
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --upgrade pip

# Installs the project with one extra. pip makes no bytecode for an editable install, and without
# any each start is slow where Python may not write its own.
$(VENV)/has-%: setup.cfg | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	$(BIN)/python -m compileall -q master node
	touch $@
