PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: demo test lint export readme docs

demo: .venv/.demo
	.venv/bin/python examples/demo.py

test: .venv/.dev
	.venv/bin/nbdev-test --n-workers 1
	.venv/bin/pytest -q

lint: .venv/.dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/ruff check --isolated --select F benchmark_lib
	.venv/bin/mypy

# Run after editing a notebook.
export: .venv/.dev
	.venv/bin/ruff format nbs
	.venv/bin/nbdev-clean
	.venv/bin/nbdev-export

# These two need quarto on the PATH.
readme: .venv/.dev
	.venv/bin/nbdev-readme

docs: .venv/.dev
	mkdir -p nbs/docs && cp docs/*.md nbs/docs
	.venv/bin/nbdev-docs; status=$$?; rm -r nbs/docs; exit $$status

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.%: settings.ini setup.py | .venv/bin/python
	.venv/bin/python -m pip install --quiet --editable ".[$*]"
	touch $@
