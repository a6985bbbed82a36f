PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: check test test-oldest test-cards lint bench gpu

check: $(READY)
	$(BIN)/pytest -m refusal_probes

test: $(READY)
	$(BIN)/pytest tests -n 2 --dist loadgroup

# The tests that touch models, on the oldest transformers that pyproject.toml allows.
# It brings an older hub client, which lacks the newer one's pytest plugin.
test-oldest: $(READY) build/oldest
	PYTHONPATH=$(CURDIR)/build/oldest $(BIN)/pytest -n 2 -m "not download" -p no:huggingface_hub \
		tests/test_capture.py tests/test_interventions.py tests/test_own_models.py

build/oldest: pyproject.toml | $(READY)
	rm -rf $@
	$(BIN)/pip install --quiet --target $@ "transformers==$$(sed -n 's/.*"transformers>=\([0-9.]*\).*/\1/p' $<)"

bench: $(READY)
	$(BIN)/pytest benchmarks -n0 -s

# The tests of what must hold on a GPU, on one simulated card and then on two.
# The simulation imports torch before the workers could limit its threads.
SIMULATED := OMP_NUM_THREADS=1 HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -p tests.simulated_cuda -m cuda
test-cards: $(READY)
	SIMULATED_CARDS=1 $(SIMULATED) -n 2 tests/test_cards.py tests/test_capture.py tests/test_interventions.py \
		-k "cards or padded-qwen3_5 or (plain_hooked_loop and llama-prefill)"
	SIMULATED_CARDS=2 $(SIMULATED) tests/test_cards.py -k verdicts

# Offline, in an environment that already holds probegate and a torch build for the card.
gpu: export HF_HUB_OFFLINE=1
gpu: PYTHON = $(firstword $(wildcard $(BIN)/python) python3)
gpu:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'torch sees no CUDA GPU'"
	timeout 240 $(PYTHON) -m pytest tests -m "cuda and not download" -n 8
	timeout 340 $(PYTHON) -m pytest benchmarks -n0 -k "not (lmprobe or memory_and or study_speed or default_study or growth)"

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
