PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: check test test-oldest lint bench

check: $(READY)
	$(BIN)/pytest -m refusal_probes

test: $(READY)
	$(BIN)/pytest tests -n 2 --dist loadgroup

# The tests that touch models, on the oldest transformers that pyproject.toml allows.
# It brings an older hub client, which lacks the newer one's pytest plugin.
test-oldest: $(READY) build/oldest
	PYTHONPATH=$(CURDIR)/build/oldest $(BIN)/pytest -n 2 -m "not download" -p no:huggingface_hub \
		tests/test_capture.py tests/test_interventions.py tests/test_own_models.py tests/test_examples.py

build/oldest: pyproject.toml | $(READY)
	rm -rf $@
	$(BIN)/pip install --quiet --target $@ "transformers==$$(sed -n 's/.*"transformers>=\([0-9.]*\).*/\1/p' $<)"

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
