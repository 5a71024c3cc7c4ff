# The Python package, which the build folder has where an installed copy does; and its tests and lint.

PYTHON_FILES := $(sort $(shell find bindings/python/moonpool -type f ! -name '*.pyc'))
PYTHON_HOME := lib/moonpool/python
PYTHON_ABI := $(BUILD)/$(PYTHON_HOME)/moonpool/_runtime/abi.py
PYTHON_BUILT := $(PYTHON_FILES:bindings/python/%=$(BUILD)/$(PYTHON_HOME)/%) $(PYTHON_ABI)

# A module that has been moved must not be found in its old place.
.PHONY: prune-python
prune-python: STALE = $(filter-out $(PYTHON_BUILT),$(shell find $(BUILD)/$(PYTHON_HOME) -type f ! -name '*.pyc' 2>/dev/null))
prune-python:
	@$(if $(STALE),rm $(STALE) && find $(BUILD)/$(PYTHON_HOME) \( -name '*.pyc' -o -type d -empty \) -delete)

$(BUILD)/$(PYTHON_HOME)/%: bindings/python/% | prune-python
	@install -D -m 644 $< $@

$(PYTHON_ABI): bindings/python/write_abi.lua core/include/moonpool.h bindings/python/moonpool/_shim/pools.hpp \
  lua/moonpool/torch_variables.lua Makefile | build-packages prune-python
	@mkdir -p $(@D)
	@luajit $< $(SONAME) >$@

$(BUILD)/include/moonpool.h: core/include/moonpool.h
	@install -D -m 644 $< $@

# The observer of values is compiled where it is used, too.
$(BUILD)/lib/moonpool/fake_cuda/values.h: bindings/fake_cuda/values.h
	@install -D -m 644 $< $@

all: $(PYTHON_BUILT) $(BUILD)/include/moonpool.h $(BUILD)/lib/moonpool/fake_cuda/values.h
install-fake: $(BUILD)/lib/moonpool/fake_cuda/values.h

.PHONY: install-python
install: install-python
install-python: $(PYTHON_BUILT)
	@rm -rf '$(DESTDIR)$(PREFIX)/$(PYTHON_HOME)/moonpool'
	@for file in $(PYTHON_BUILT:$(BUILD)/$(PYTHON_HOME)/%=%); do \
	  install -D -m 644 "$(BUILD)/$(PYTHON_HOME)/$$file" '$(DESTDIR)$(PREFIX)/$(PYTHON_HOME)/'"$$file" || exit; done

# An environment of its own for each version. TORCH_PYTHON=... uses one of yours instead.
TORCH ?= 2.11.0
TORCH_PYTHON ?= $(abspath $(BUILD))/torch-$(TORCH)/bin/python
TORCH_READY := $(if $(filter file,$(origin TORCH_PYTHON)),$(BUILD)/torch-$(TORCH)/ready)

$(BUILD)/torch-$(TORCH)/ready: bindings/python/tests/requirements.txt
	@$(PACKAGES) torch
	@echo "Installing PyTorch $(TORCH) under $(@D); it takes about 6 GB" >&2
	@python3 -m venv $(@D)
	@$(@D)/bin/python -m pip install -q torch==$(TORCH) -r $<
	@$(@D)/bin/python -m pip install -q --no-deps mosaicml==0.32.1
	@touch $@

.PHONY: torch-environment test-torch test-slow test-pythons lint-torch
torch-environment: $(TORCH_READY)

TORCH_TESTS ?= bindings/python/tests
test-torch test-slow: all $(TORCH_READY)
	@$(PACKAGES) drivers
	@$(PACKAGES) busted
	@$(TORCH_PYTHON) -m pytest -q -p no:cacheprovider -m '$(if $(filter test-torch,$@),not )slow' $(TORCH_TESTS) $(PYTEST_FLAGS)

# Real packages beside moonpool, in an environment of their own. NEIGHBOURS_FLAGS=vllm picks some jobs.
$(BUILD)/neighbours/ready: spec/neighbours/requirements.txt
	@$(PACKAGES) torch
	@echo "Installing vLLM, TRL, DeepSpeed, bitsandbytes and diffusers under $(@D); it takes about 10 GB" >&2
	@python3 -m venv $(@D)
	@$(@D)/bin/python -m pip install -q -r $<
	@touch $@

.PHONY: test-neighbours
test-neighbours: all $(BUILD)/neighbours/ready
	@$(BUILD)/neighbours/bin/python -B spec/neighbours/run.py $(BUILD) $(NEIGHBOURS_FLAGS)

# The binding reads CPython's own structs. These are the ends of each release that it knows, and one that has crashed it.
PYTHONS ?= 3.10.0 3.10.22 3.11.0 3.11.17 3.12.0 3.12.15 3.13.0 3.13.16 3.13.0t 3.13.13t 3.14.0 3.14.8 3.14.0t 3.14.2t \
  3.14.7t 3.15.0 3.15.1
test-pythons:
	@sh bindings/python/tests/shim/pythons.sh $(abspath $(BUILD))/pythons $(PYTHONS)

lint-torch: all $(TORCH_READY)
	@$(PACKAGES) lint
	@$(TORCH_PYTHON) -m mypy --config-file .mypy.ini --no-error-summary bindings/python/moonpool
	@PYTHONPATH=$(BUILD)/$(PYTHON_HOME) $(TORCH_PYTHON) bindings/python/tests/shim/tidy.py
