PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin
# Most installed modules are never imported, so each is byte-compiled on first use instead.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

# The two ends of what pyproject.toml admits: a Python for uv to find or fetch, and a resolution.
PYTHON_oldest ?= 3.10
PYTHON_newest ?= 3.14
RESOLUTION_oldest := lowest-direct
RESOLUTION_newest := highest
UV := $(VENV)-uv/bin/uv

.PHONY: demo test test-slow test-versions test-oldest test-newest test-peers lint bench bench-defaults \
	gpu-check FORCE

demo: $(VENV)/.extra-examples
	$(BIN)/python examples/sngan.py $(ARGS)

test: $(VENV)/.extra-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: $(VENV)/.extra-dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow $(ARGS)

test-versions: test-oldest test-newest

test-oldest test-newest: test-%: $(UV)
	test -x $(VENV)-$*/bin/python || $(UV) venv --quiet --seed --python $(PYTHON_$*) $(VENV)-$*
	$(UV) pip install --quiet --python $(VENV)-$* --upgrade --resolution $(RESOLUTION_$*) \
		--editable ".[dev]"
	$(VENV)-$*/bin/python -m pytest -n 2 --dist worksteal $(ARGS)

test-peers: $(VENV)/.extra-dev $(VENV)/.timm
	$(BIN)/python -m pytest -n 2 --dist worksteal tests/peers $(ARGS)

lint: $(VENV)/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.extra-bench
	$(BIN)/python -m benchmarks $(ARGS)

bench-defaults: $(VENV)/.extra-bench $(VENV)/.timm
	$(BIN)/python -m benchmarks.defaults $(ARGS)

gpu-check: $(VENV)/.extra-dev $(VENV)/.extra-bench
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

# torch goes in first and alone, so that no other package chooses its build.
$(VENV)/.torch: FORCE
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@test "$$(cat $@ 2>/dev/null)" = "$(TORCH)" || \
		{ $(INSTALL) "$(TORCH)" && echo "$(TORCH)" > $@; }

$(VENV)/.extra-%: $(VENV)/.torch pyproject.toml
	$(INSTALL) --editable ".[$*]"
	@touch $@

# timm's dependencies would bring torchvision, and with it another torch.
$(VENV)/.timm: $(VENV)/.extra-peers
	$(INSTALL) --no-deps timm
	@touch $@

$(UV):
	$(PYTHON) -m venv $(VENV)-uv
	$(VENV)-uv/bin/python -m pip install --quiet uv
