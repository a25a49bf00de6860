PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
DEMO_INSTALLED := $(VENV)/.demo-installed
LABEL_VENV ?= .venv-label
NNUNET_VENV ?= .venv-nnunet
ROUNDS ?= 3
# Create an environment that holds only the packages that differ from $(VENV), and imports the others from there.
LAYERED_VENV = $(BIN)/python -m venv $(@D) && \
	$(BIN)/python -c 'import sysconfig as s; print(f"import site; site.addsitedir({s.get_path("purelib")!r})")' \
	> "$$($(@D)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/shared.pth"

.PHONY: install label demo lint format test test-slow bench gpu-check

install: $(INSTALLED)

$(INSTALLED): setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[test]"
	touch $@ $(DEMO_INSTALLED)

$(DEMO_INSTALLED): setup.cfg pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[demo]"
	touch $@

label: $(LABEL_VENV)/.installed

# MONAI Label needs pydicom 2, for pydicom-seg, whose own caps on NumPy and jsonschema are too old for this Python.
$(LABEL_VENV)/.installed: $(INSTALLED)
	$(LAYERED_VENV)
	$(LABEL_VENV)/bin/python -m pip install --quiet --no-warn-conflicts --editable ".[label]"
	$(LABEL_VENV)/bin/python -m pip install --quiet --no-deps monailabel==0.8.5 pydicom-seg==0.4.1
	ln -sf $(abspath $(BIN))/torchrun $(LABEL_VENV)/bin
	touch $@

# Read from the environment, so that the shell does not interpret characters in the path.
demo: export DEMO_SCAN := $(value SCAN)
demo: $(DEMO_INSTALLED)
	@$(BIN)/hbformer segment --bundle synapse --output demo_output -- \
		"$${DEMO_SCAN:-$$($(BIN)/python -c 'from pydicom.data import get_testdata_file as f; print(f("explicit_VR-UN.dcm"))')}"

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

test: $(INSTALLED)
	$(BIN)/pytest -m "not slow"

test-slow: label
	$(BIN)/pytest -m slow

# nnU-Net needs an older timm.
$(NNUNET_VENV)/.installed: $(INSTALLED)
	$(LAYERED_VENV)
	$(NNUNET_VENV)/bin/python -m pip install --quiet nnunetv2
	touch $@

bench: export BENCH_SCAN := $(value SCAN)
bench: CT_OPTIONS = --rounds $(ROUNDS) $${BENCH_SCAN:+--scan "$$BENCH_SCAN"}
bench: label $(NNUNET_VENV)/.installed
	for benchmark in networks training_input scoring slide; do $(BIN)/python benchmarks/$$benchmark.py || exit; done
	$(BIN)/python benchmarks/segment.py $(CT_OPTIONS) --nnunet $(NNUNET_VENV)/bin/python
	$(BIN)/python benchmarks/interfaces.py $(CT_OPTIONS) --label $(LABEL_VENV)/bin/hbformer

# Uses the active environment and downloads nothing, so that it runs on a cluster's node.
gpu-check: PYTHON = python3
gpu-check:
	$(PYTHON) -m pytest -m cuda tests/test_cuda.py
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) benchmarks/networks.py --device cuda
	PYTHONPATH=.:$$PYTHONPATH $(PYTHON) benchmarks/training_input.py --device cuda
