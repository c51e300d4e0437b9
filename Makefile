PYTHON ?= python3
BIN := .venv/bin
COMPOSE ?= docker compose
# Each worker has its own PostgreSQL and RabbitMQ. Many tests wait for a lease or a time-out, so three suit two cores.
PYTEST := $(BIN)/pytest --numprocesses=3 --dist=worksteal

.PHONY: run compose test test-all test-console model lint lock

run: .venv/installed
	$(BIN)/orderflow up $(ARGS)

compose:
	sh deploy/compose/secrets.sh
	$(COMPOSE) up --build $(ARGS)

test: lint
	$(PYTEST) -m 'not (slow or console or image)' $(ARGS)

# `make test`, and then what it leaves out: the slow tests, and those that need Chromium.
test-all: test
	$(PYTEST) -m '(slow or console) and not image' $(ARGS)

test-console: .venv/installed
	$(BIN)/pytest -m console $(ARGS)

model:
	sh model/check.sh

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/orderflow contracts --strict

lock:
	$(BIN)/uv pip compile --quiet --all-extras --universal --python-version 3.11 \
		--no-header --annotation-style line --output-file requirements.lock pyproject.toml

.venv/installed: pyproject.toml requirements.lock
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint requirements.lock uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
		--constraint requirements.lock --all-extras --requirement pyproject.toml --editable .
	touch $@

# A folder of tests can bring targets of its own.
-include $(wildcard tests/*/targets.mk)
