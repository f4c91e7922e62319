PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test lint export lock readme docs

demo: .venv/.demo
	.venv/bin/python examples/demo.py

test: .venv/.dev
	.venv/bin/nbdev-test --n-workers 1
	.venv/bin/pytest -q
	.venv/bin/pytest -q tests/simulated
lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/ruff check --isolated --select F benchmark_lib
	.venv/bin/lint-imports
	.venv/bin/mypy
# Run after editing a notebook.
export: .venv/.dev
	.venv/bin/ruff format nbs
	.venv/bin/nbdev-clean
	.venv/bin/nbdev-export

# Moves every locked package to its newest release. For one package: make lock UPGRADE="--upgrade-package NAME".
UPGRADE ?= --upgrade
lock: .venv/.dev
	.venv/bin/uv pip compile --quiet pyproject.toml --extra dev --extra demo --universal --python-version 3.10 \
		--no-annotate --custom-compile-command "make lock" --output-file constraints.txt $(UPGRADE)

# These two need quarto on the PATH.
readme: .venv/.dev
	.venv/bin/nbdev-readme

docs: .venv/.dev
	mkdir -p nbs/docs && cp docs/*.md nbs/docs
	.venv/bin/nbdev-docs; status=$$?; rm -r nbs/docs; exit $$status

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.%: settings.ini setup.py constraints.txt | .venv/bin/python
	.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
