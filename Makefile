PYTHON ?= python3
BIN := .venv/bin
# How many test processes run at once. With 0, pytest runs the tests itself.
JOBS ?= 2
# Many tests start a process, and without cached bytecode each would compile torch again.
unexport PYTHONDONTWRITEBYTECODE

# The tests that other environments run. They need neither Ray, lm-eval, a browser nor a cloud.
WINDOWS_TESTS := tests/backends/cpu tests/data tests/exporters tests/formats tests/runs tests/training/test_resume.py \
	tests/test_shell.py tests/test_storage.py
CORE_TESTS := tests/cli tests/data tests/exporters tests/formats tests/inference tests/memory \
	tests/backends tests/models tests/objectives tests/ops tests/runs tests/setup tests/training \
	tests/distributed/test_local.py
# What `make check` leaves to `make test`: tests that start other processes or train many models.
LONGER_TESTS := tests/backends/cpu/test_compiler.py tests/data/sources tests/distributed \
	tests/evaluation/test_harness.py tests/exporters/test_export.py tests/exporters/test_gguf.py \
	tests/memory/test_plans.py tests/models/test_families.py tests/objectives/test_workers.py \
	tests/reports/test_watching.py tests/server/test_page.py tests/simulated/test_cards.py \
	tests/synthesis/test_endpoint.py tests/synthesis/test_teach.py tests/test_notebook.py \
	tests/test_real_model.py tests/test_remote.py tests/training/test_evaluator.py \
	tests/training/test_from_scratch.py tests/training/test_memory_options.py \
	tests/training/test_resume.py tests/vision/test_training.py
# Tiny models gain nothing from a second thread, so each core takes tests of its own.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) --dist loadfile --no-loadscope-reorder

.PHONY: install demo docs gpu-report check test test-arm test-hosts test-lowest test-slow test-vision test-windows test-xla lint format

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@

# Exports must also load in transformers 4, which the tests run from this folder.
.venv/transformers4: | .venv/installed
	$(BIN)/pip install --quiet --upgrade --target $@.partial --no-deps \
		'transformers==4.57.*' 'tokenizers==0.22.*' 'huggingface_hub==0.36.*' \
		requests urllib3 certifi charset-normalizer
	mv $@.partial $@

demo: install
	$(BIN)/python examples/demo.py

docs: install
	$(BIN)/python -m scripts.generate

check: lint .venv/transformers4
	$(PYTEST) --quiet -rfE $(addprefix --ignore=,$(LONGER_TESTS))

test: lint .venv/transformers4
	$(PYTEST)

# Long tests that mostly repeat those of `make test`, on other devices, families or objectives.
test-slow: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(JOBS) -m slow

# Every GPU test and a speed table, as one page. Once installed, it needs no network.
gpu-report: install
	@$(BIN)/python benchmarks/gpu.py

# Two hosts in network and mount namespaces, under torchrun and on Ray. It needs root and iproute2.
test-hosts: install
	$(BIN)/pytest -m hosts tests/distributed

# The oldest release of each dependency that pyproject.toml allows. Its torch is of about 7 GB.
.venv-lowest/installed: pyproject.toml | .venv/installed
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip compile --quiet --resolution lowest-direct --only-binary :all: pyproject.toml \
		--extra hdf5 --extra quantize --output-file .venv-lowest/lowest.txt
	$(BIN)/uv pip install --quiet --python .venv-lowest --requirements .venv-lowest/lowest.txt \
		--editable '.[test]'
	$(BIN)/uv pip install --quiet --python .venv-lowest --constraint constraints.txt --no-deps trl
	touch $@

test-lowest: .venv-lowest/installed
	OMP_NUM_THREADS=1 .venv-lowest/bin/pytest --numprocesses $(JOBS) --dist loadfile $(CORE_TESTS)

# Windows' Python 3.11 under Wine.
.venv-windows/installed: pyproject.toml constraints.txt scripts/wine-python | .venv/installed
	scripts/wine-python --install
	touch $@

test-windows: .venv-windows/installed
	OMP_NUM_THREADS=1 scripts/wine-python -m pytest $(WINDOWS_TESTS)

# The CPU kernels, compiled for 64-bit Arm and run under QEMU.
.venv-arm/installed: pyproject.toml scripts/arm-python | .venv/installed
	scripts/arm-python --install
	touch $@

test-arm: .venv-arm/installed
	OMP_NUM_THREADS=1 scripts/arm-python -m pytest tests/backends/cpu/test_kernels.py \
		tests/backends/cpu/test_matmul.py

# Most processors of images need torchvision, which loads only beside its own torch, of about 6 GB.
.venv-vision/installed: pyproject.toml
	$(PYTHON) -m venv .venv-vision
	.venv-vision/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 num2words \
		--editable '.[test]'
	touch $@

test-vision: .venv-vision/installed
	OMP_NUM_THREADS=1 .venv-vision/bin/pytest --numprocesses $(JOBS) -m '' tests/vision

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
