# Each target sets up what it needs, in $(ENV_DIR). Only Python, make and git must be there.
PYTHON ?= python3
ENV_DIR ?= .env
BIN := $(abspath $(ENV_DIR))/bin
MMDET_DIR ?= $(ENV_DIR)-mmdet
MMDET_PYTHON := $(abspath $(MMDET_DIR))/bin/python
PIP := $(BIN)/python -m pip install --quiet
# Many tests start a Python, which would otherwise compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-mmdet lint env

demo: $(ENV_DIR)/.package
	$(BIN)/python tools/analyze_model.py --config-file configs/mask_rcnn_small.yaml \
		--tasks flop activation -n 10
	@echo
	$(BIN)/d2flops analyze COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x --data d2flops_synthetic

# xdist would leave files with few tests for last, and ours with the fewest are the slowest.
test test-slow: $(ENV_DIR)/.test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q --numprocesses 2 --dist loadfile \
		--no-loadscope-reorder -m "$(if $(filter test,$@),not slow,slow)"

test-mmdet: $(MMDET_DIR)/.test
	OMP_NUM_THREADS=1 $(MMDET_PYTHON) -m pytest -q --numprocesses 2 --dist loadfile --mmdet \
		tests/families/mmdet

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

# mmdet 3.3 refuses mmcv 2.2.0 by its number alone, so its limit is raised.
$(MMDET_DIR)/.conda: .ci/mmdet.yml
	$(PYTHON) tools/create_environment.py .ci/mmdet.yml $(MMDET_DIR)
	sed -i.orig "s/^mmcv_maximum_version = .*/mmcv_maximum_version = '2.3.0'/" \
		$(MMDET_DIR)/lib/python3.11/site-packages/mmdet/__init__.py
	touch $@

# GLIP and Grounding DINO use names that later versions of transformers have dropped.
$(MMDET_DIR)/.test: $(MMDET_DIR)/.conda pyproject.toml
	$(MMDET_PYTHON) -m pip install --quiet --editable . fairscale hypothesis pytest \
		"pytest-xdist>=3.6" scikit-image scikit-learn timm "transformers==4.49.*"
	touch $@
