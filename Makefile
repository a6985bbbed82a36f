PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: check test lint bench

check: $(READY)
	$(BIN)/pytest -m refusal_probes

test: $(READY)
	$(BIN)/pytest tests -n 2 --dist loadgroup

bench: $(READY)
	$(BIN)/pytest benchmarks -n0 -s

# mypy and import-linter cannot follow the folder mapping, so they read the installed layout.
lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/installed && mkdir -p build/installed
	cp -Rp probegate build/installed/
	cp -Rp checks fixtures probes reports build/installed/probegate/
	cd build/installed && ../../$(BIN)/mypy --config-file ../../pyproject.toml --cache-dir ../../.mypy_cache probegate
	cd build/installed && ../../$(BIN)/lint-imports --config ../../pyproject.toml --no-cache

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
