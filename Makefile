# Each target makes the environment that it needs.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test lint chaos notebooks bench bench-remote
.PHONY: test-slow test-oldest test-peers test-remote test-composer test-install test-release

demo: .venv/.demo
	$(BIN)/python -m lightning_latents.demo

test: lint
	$(BIN)/python $(PYTEST) -m "not slow"

test-slow: .venv/.dev
	$(BIN)/python $(PYTEST) -m slow

test-release: .venv/.dev
	$(BIN)/python -m tests.release.compare $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos $(ARGS)

notebooks: .venv/.notebooks
	$(BIN)/python notebooks/run.py $(ARGS)

bench: .venv-bench/.made
	$(BIN)/python -m benchmarks $(ARGS)

bench-remote: .venv-bench/.made
	scripts/install-seaweedfs.sh
	$(BIN)/python -m benchmarks.remote $(ARGS)

test-remote: .venv/.dev
	scripts/install-seaweedfs.sh
	TEST_S3_SERVER=seaweedfs $(BIN)/python -m pytest tests/remote

test-oldest: .venv-oldest/.made
	.venv-oldest/bin/python $(PYTEST) tests/order tests/loading tests/trainer tests/cli/test_trainer.py

test-peers: .venv-peers/.made
	.venv-peers/bin/python -m pytest tests/peers

test-composer: .venv-composer/.made
	.venv-composer/bin/python -m pytest --confcutdir tests/composer tests/composer

test-install: .venv/.demo
	scripts/check-install.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

# .venv/.demo stands for the extra `demo`, and so on.
.venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

# The peers pin an older NumPy, but can borrow our torch.
.venv-bench/.made: benchmarks/requirements.txt
.venv-peers/.made: tests/peers/requirements.txt
.venv-bench/.made .venv-peers/.made: .venv/.dev
	scripts/borrowing-env.sh $(@D) $(filter %.txt,$^)
	touch $@

# These need a torch of their own.
.venv-oldest/.made .venv-composer/.made: .venv-%/.made: tests/%/requirements.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable . --requirement $<
	touch $@
