# Each target sets up what it needs, in $(ENV_DIR). Only Python, make and git must be there.
PYTHON ?= python3
ENV_DIR ?= .env
BIN := $(abspath $(ENV_DIR))/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test lint env

demo: $(ENV_DIR)/.package
	$(BIN)/python tools/analyze_model.py --config-file configs/mask_rcnn_small.yaml \
		--tasks flop activation -n 10
	@echo
	$(BIN)/d2flops analyze COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x --data d2flops_synthetic

test: $(ENV_DIR)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile

lint: $(ENV_DIR)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

env: $(ENV_DIR)/.package

$(ENV_DIR)/.conda: environment.yml
	$(PYTHON) tools/create_environment.py environment.yml $(ENV_DIR)
	touch $@

$(ENV_DIR)/.package: $(ENV_DIR)/.conda pyproject.toml
	$(PIP) --editable .
	touch $@

$(ENV_DIR)/.test $(ENV_DIR)/.lint: $(ENV_DIR)/.%: $(ENV_DIR)/.package
	$(PIP) --editable ".[$*]"
	touch $@
