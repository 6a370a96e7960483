PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test lint

demo: .venv/library
	$(BIN)/seqloader demo

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/library: pyproject.toml constraints.txt seqloader/worker/_frames.c
	$(PYTHON) -m venv .venv
	$(PIP) 'pip>=25.1'
	$(PIP) --editable '.[torch]'
	touch $@

.venv/tools: .venv/library
	$(PIP) --editable '.[torch,atari,gymnasium,plot,ray,tensordict]' --group test --group lint
	touch $@
