PYTHON ?= python3
VENV = .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)

.PHONY: demo quick test test-newest lint export outputs lock readme docs

demo: .venv/.demo
	.venv/bin/python examples/demo.py

# Two processes share two cores, so their threads must sleep when idle and not spin.
IN_PARALLEL = OMP_WAIT_POLICY=passive $(VENV)/bin/pytest -q -n 2 --dist loadfile
QUICK = $(addprefix tests/,questions/test_benchmark.py questions/test_compare.py questions/test_extend.py core data engine questions/test_gate.py views \
	profilers/test_counting.py profilers/test_layers.py)

quick: .venv/.dev
	$(IN_PARALLEL) $(QUICK)

test: .venv/.dev
	$(MAKE) --no-print-directory run-tests

# The tests start hundreds of processes. Where Python writes no bytecode, each would compile the package again.
run-tests:
	$(VENV)/bin/python -m compileall -q benchmark_lib
	OMP_WAIT_POLICY=passive $(VENV)/bin/nbdev-test --n-workers 2
	$(IN_PARALLEL)
	$(IN_PARALLEL) --dist load tests/simulated

# The tests and the demo on the newest release of torch, which the lock holds back.
NEWEST = .venv-newest
test-newest: $(NEWEST)
	$(MAKE) --no-print-directory run-tests VENV=$(NEWEST)
	$(NEWEST)/bin/python examples/demo.py

.PHONY: $(NEWEST) run-tests
$(NEWEST): .venv/.dev
	.venv/bin/uv venv --quiet --allow-existing --seed --python .venv/bin/python $@
	echo torch > $@/overrides.txt
	.venv/bin/uv pip install --quiet --python $@ --upgrade --compile-bytecode --overrides $@/overrides.txt --editable ".[dev]"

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

NOTEBOOKS ?= nbs
outputs: .venv/.dev
	.venv/bin/nbdev-test --n-workers 1 --save $(NOTEBOOKS)
	.venv/bin/nbdev-clean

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

# pip would compile on one core, and the packages' own tests too. A few files are for other Pythons, and fail.
.venv/.%: settings.ini setup.py constraints.txt | .venv/bin/python
	.venv/bin/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[$*]"
	.venv/bin/python -m compileall -qq -j 0 -x '/tests/' .venv/lib || true
	touch $@
