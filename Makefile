PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test test-xla lint format

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# Exports must also load in transformers 4, which the tests run from this folder.
.venv/transformers4: | .venv/installed
	$(BIN)/pip install --quiet --upgrade --target $@.partial --no-deps \
		'transformers==4.57.*' 'tokenizers==0.22.*' 'huggingface_hub==0.36.*' \
		requests urllib3 certifi charset-normalizer
	mv $@.partial $@

demo: install
	$(BIN)/python examples/demo.py

# Tiny models gain nothing from a second thread, so each core takes tests of its own.
test: lint .venv/transformers4
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# torch_xla needs its own version of torch, so it has an environment of its own, of about 7 GB.
.venv-xla/installed: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install --quiet torch==2.9.0 torch_xla==2.9.0 pytest hypothesis --editable .
	touch $@

test-xla: .venv-xla/installed
	PJRT_DEVICE=CPU CPU_NUM_DEVICES=2 TPU_SKIP_MDS_QUERY=1 \
	LD_LIBRARY_PATH=$$($(PYTHON) -c "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))") \
	.venv-xla/bin/pytest tests/training/test_xla.py

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff format
	$(BIN)/ruff check --fix
