# Each target sets up what it needs under $(VENV). Only Python 3.11+ and make are required.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
ZOO_VENV := $(VENV)/zoo
COMPAT_VENV := $(VENV)/compat
OPENVINO := openvino>=2026.5
TORCH := torch==2.13.0
WINDOWS_TESTS := tests/runtime tests/cli/test_cli.py tests/platforms/test_on_windows.py \
	$(addprefix tests/driver/test_,cache.py overwriting.py workers.py) tests/cli/test_files.py

export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export PIP_DISABLE_PIP_VERSION_CHECK := 1

.PHONY: compat demo test test-torch test-windows lint bench zoo bench-language language-zoo

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 $(ARGS)

test-torch: $(VENV)/.torch
	$(BIN)/python -m pytest -n 2 tests/pytorch $(ARGS)

# Under Wine. ARGS=tests/ops/test_onnx_suite.py adds the node suite.
test-windows: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" .ci/wine.sh $(VENV)/windows
	$(VENV)/windows/python -m pytest -n 2 -p no:cacheprovider $(WINDOWS_TESTS) $(ARGS) </dev/null
	WINEPREFIX=$(abspath $(VENV))/windows/wine WINEDEBUG=-all LC_ALL=C.UTF-8 \
		$(BIN)/python -m pytest tests/export/test_dll.py

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

bench: $(VENV)/.bench zoo
	$(BIN)/python -m benchmarks $(MODELS) $(ARGS)

zoo: $(ZOO_VENV)/.ready
	$(ZOO_VENV)/bin/python -m benchmarks.zoo get $(or $(MODELS),--all)

bench-language: $(VENV)/.language language-zoo
	$(BIN)/python -m benchmarks language $(MODELS) $(ARGS)

language-zoo: $(VENV)/export-genai/.ready $(VENV)/export-optimum/.ready
	$(VENV)/export-genai/bin/python -m benchmarks.language.export genai
	$(VENV)/export-optimum/bin/python -m benchmarks.language.export optimum

# Packages written for ONNX Runtime: their results on it, then on Onnxite with it uninstalled.
compat: | $(BIN)/pip
	$(PYTHON) -m venv $(COMPAT_VENV)
	$(COMPAT_VENV)/bin/pip install --quiet '$(TORCH)' --editable '.[hub,ort,torch]' \
		rapidocr-onnxruntime faster-whisper piper-tts fastembed 'optimum[onnxruntime]' \
		sentence-transformers magika chromadb pymupdf4llm
	$(COMPAT_VENV)/bin/python -P benchmarks/compat.py record $(COMPAT_VENV)/results
	$(COMPAT_VENV)/bin/python -P benchmarks/compat.py beside $(COMPAT_VENV)/results
	$(COMPAT_VENV)/bin/pip uninstall --quiet --yes onnxruntime
	$(COMPAT_VENV)/bin/python -P benchmarks/compat.py check $(COMPAT_VENV)/results

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	"Onnxite needs Python 3.11 or newer: try make PYTHON=python3.11")'
	@echo "Making a virtual environment in $(VENV)"
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable '.[hub,ort]'
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@

$(VENV)/.torch: $(VENV)/.dev
	$(BIN)/pip install --quiet '$(TORCH)' --editable '.[torch]'
	@touch $@

# --no-deps leaves out openvino-telemetry; its only other dependency is NumPy.
$(VENV)/.bench: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-deps '$(OPENVINO)'
	@touch $@

# llama.cpp is built from source, for this CPU.
$(VENV)/.language: $(VENV)/.dev
	$(BIN)/pip install --quiet --no-binary llama-cpp-python gguf llama-cpp-python onnxruntime-genai
	@touch $@

$(VENV)/export-%/.ready: benchmarks/language/requirements-%.txt | $(BIN)/pip
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	@touch $@

# The exporters are pinned and large, so they get an environment of their own.
$(ZOO_VENV)/.ready: $(wildcard benchmarks/zoo/requirements*.txt) | $(BIN)/pip
	$(PYTHON) -m venv $(ZOO_VENV)
	$(ZOO_VENV)/bin/pip install --quiet -r benchmarks/zoo/requirements-export.txt
	@touch $@
