# The wheel, the bundle of checks for a GPU machine, and the benchmarks that need PyTorch.

.PHONY: wheel gpu-bundle bench-torch bench-values bench-accuracy bench-machines bench-cures bench-share search print-cuda-home cuda-headers

JOBS ?= 200
PIP := $(BUILD)/wheel/tools/bin/python -m pip
BUNDLE := $(BUILD)/gpu-bundle

print-cuda-home:
	@echo '$(if $(HAVE_CUDA),$(CUDA_HOME))'

# Debian's Python has no pip of its own.
$(BUILD)/wheel/tools/ready: | build-packages
	@$(PACKAGES) torch
	@python3 -m venv $(@D)
	@touch $@

wheel: $(BUILD)/wheel/tools/ready
	@rm -rf $(BUILD)/dist
	@MOONPOOL_WHEEL_BUILD=$(abspath $(BUILD))/wheel/build $(PIP) wheel -q --no-deps -w $(BUILD)/dist ./bindings/python
	@ls $(BUILD)/dist/*.whl

# The cuda.h of each release that moonpool claims, from NVIDIA's wheels. There was no 12.7.
CUDA_RELEASES := 12.0 12.1 12.2 12.3 12.4 12.5 12.6 12.8 12.9 13.0 13.1 13.2 13.3 13.4 13.5

$(BUILD)/cuda-headers/%/cuda.h: | $(BUILD)/wheel/tools/ready
	@rm -rf $(@D)
	@$(PIP) install -q --disable-pip-version-check --no-deps --target $(@D)/wheel \
	  'nvidia-cuda-runtime$(if $(filter 12.%,$*),-cu12)==$*.*'
	@mv $(@D)/wheel/nvidia/*/include/cuda.h $@
	@rm -rf $(@D)/wheel

cuda-headers: $(CUDA_RELEASES:%=$(BUILD)/cuda-headers/%/cuda.h)
	@echo $(CUDA_RELEASES) >$(BUILD)/cuda-headers/ready

$(BUILD)/spec/driver_probe: $(call objects,$(wildcard spec/gpu/probe/*.c))
	@mkdir -p $(@D)
	@$(LINK) $^ -pthread -ldl -o $@

gpu-bundle: wheel $(BUILD)/spec/cuda_cases $(BUILD)/spec/driver_probe
	@rm -rf $(BUNDLE)
	@python3 -m zipfile -e $(BUILD)/dist/*.whl $(BUNDLE)/wheel
	@chmod +x $(BUNDLE)/wheel/moonpool/_native/bin/* $(BUNDLE)/wheel/moonpool/_native/lib/moonpool/doctor_probe
	@install -m 644 -t $(BUNDLE) spec/gpu/*.py
	@install -m 644 docs/gpu-checks.md $(BUNDLE)/README.md
	@install -s $(BUILD)/spec/cuda_cases $(BUILD)/spec/driver_probe $(BUNDLE)
	@echo "Copy $(BUNDLE) to a machine with a GPU and PyTorch, and run: python gpu-bundle/run.py"

bench-values: all $(TORCH_READY)
	@$(TORCH_PYTHON) -B spec/bench/values.py $(PROGRAM) $(BENCH_FLAGS)

bench-torch: all $(TORCH_READY)
	@PYTHONPATH=$(abspath $(BUILD))/$(PYTHON_HOME) $(TORCH_PYTHON) -B spec/bench/beside_pytorch.py $(BENCH_FLAGS) $(TRACES)

bench-accuracy: all $(TORCH_READY)
	@$(TORCH_PYTHON) -B spec/bench/accuracy/run.py $(BUILD) $(BENCH_FLAGS)

bench-machines: all $(TORCH_READY)
	@$(TORCH_PYTHON) -B spec/bench/machines/run.py $(BUILD) $(BENCH_FLAGS)

bench-cures: all $(TORCH_READY)
	@$(TORCH_PYTHON) -B spec/bench/cures.py $(PROGRAM) $(BENCH_FLAGS)

bench-share: all $(TORCH_READY)
	@PYTHONPATH=$(abspath $(BUILD))/$(PYTHON_HOME) $(TORCH_PYTHON) -B spec/bench/one_card.py

search: all $(TORCH_READY)
	@PYTHONPATH=$(abspath $(BUILD))/$(PYTHON_HOME) $(TORCH_PYTHON) -B spec/bench/search.py $(SEED) $(JOBS) $(BENCH_FLAGS)
