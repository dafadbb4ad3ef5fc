# Each target makes the environment that it needs.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
BIN := .venv/bin
PYTEST := -m pytest --numprocesses 2 --dist loadfile

.PHONY: demo test lint docs chaos notebooks bench bench-remote check-pythons test-newest
.PHONY: test-slow test-oldest test-peers test-remote test-composer test-deepspeed test-install test-release
.PHONY: test-huggingface test-litgpt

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

docs: .venv/.dev
	PATH="$(BIN):$$PATH" mkdocs build

check-pythons: .venv/.dev
	for version in 3.10 3.15; do \
		$(BIN)/uv pip compile --quiet --only-binary :all: --python-version $$version pyproject.toml > /dev/null || exit 1; \
	done

chaos: .venv/.dev
	$(BIN)/python -m tests.chaos $(ARGS)

notebooks: .venv/.notebooks
	$(BIN)/python notebooks/run.py $(ARGS)

bench: .venv-bench/.made .venv-huggingface/.made
	$(BIN)/python -m benchmarks $(ARGS)

bench-remote: .venv-bench/.made
	scripts/install-seaweedfs.sh
	$(BIN)/python -m benchmarks.remote $(ARGS)

test-remote: .venv/.dev
	scripts/install-seaweedfs.sh
	TEST_S3_SERVER=seaweedfs $(BIN)/python -m pytest tests/remote

test-oldest: .venv-oldest/.made
	.venv-oldest/bin/python $(PYTEST) tests/order tests/loading tests/trainer tests/cli/test_trainer.py

test-newest:
	$(PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable '.[dev]'
	.venv-newest/bin/python $(PYTEST) -m "not slow"

test-peers: .venv-peers/.made
	.venv-peers/bin/python -m pytest tests/peers

test-deepspeed: .venv-deepspeed/.made
	.venv-deepspeed/bin/python -m pytest tests/deepspeed

test-huggingface: .venv-huggingface/.made
	.venv-huggingface/bin/python -m pytest tests/huggingface

# litgpt needs an older huggingface_hub, which lacks the pytest plugin that the borrowed one announces.
test-litgpt: .venv-litgpt/.made
	.venv-litgpt/bin/python -m pytest -p no:huggingface_hub tests/litgpt

test-composer: .venv-composer/.made
	.venv-composer/bin/python -m pytest --confcutdir tests/composer tests/composer

test-install: .venv/.demo
	scripts/check-install.sh

$(BIN)/python:
	$(PYTHON) -m venv .venv

# .venv/.demo stands for the extra `demo`, and so on.
.venv/.%: pyproject.toml constraints/main.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints/main.txt --editable '.[$*]'
	touch $@

# Other projects pin releases that ours should not be held to, but can borrow our torch.
.venv-bench/.made: benchmarks/requirements.txt constraints/benchmarks.txt .venv/.dev
	scripts/borrowing-env.sh $(@D) $< constraints/benchmarks.txt
	touch $@

.venv-%/.made: tests/%/requirements.txt constraints/%.txt .venv/.dev
	scripts/borrowing-env.sh $(@D) $< constraints/$*.txt
	touch $@

# These need a torch of their own.
.venv-oldest/.made: PYTHON = $(OLDEST_PYTHON)
.venv-oldest/.made .venv-composer/.made: .venv-%/.made: tests/%/requirements.txt constraints/%.txt pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint constraints/$*.txt --editable . --requirement $<
	touch $@
