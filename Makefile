PYTHON ?= python3
TORCH ?= torch==2.13.0
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint bench FORCE

demo: $(VENV)/.extra-examples
	$(BIN)/python examples/sngan.py $(ARGS)

test: $(VENV)/.extra-dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(VENV)/.extra-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.extra-bench
	$(BIN)/python -m benchmarks $(ARGS)

# torch goes in first and alone, so that no other package chooses its build.
$(VENV)/.torch: FORCE
	@test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@test "$$(cat $@ 2>/dev/null)" = "$(TORCH)" || \
		{ $(BIN)/python -m pip install --quiet "$(TORCH)" && echo "$(TORCH)" > $@; }

$(VENV)/.extra-%: $(VENV)/.torch pyproject.toml
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@touch $@
