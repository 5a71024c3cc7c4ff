# The Makefile's targets for specs, benchmarks, linters and generated docs.

.PHONY: test test-programs gpu-test bench lint format docs

export LUA_PATH := $(CURDIR)/lua/?.lua;$(CURDIR)/lua/?/init.lua;$(CURDIR)/?.lua;;
export MOONPOOL_LIBRARY := $(abspath $(LIBRARY))
export MOONPOOL_OUT := none
export MOONPOOL_BUILD := $(abspath $(BUILD))
export MOONPOOL_BUILD_NAME := $(BUILD)

HARNESS := $(call objects,spec/support/harness.c)
CUDA_SOURCES := $(wildcard core/device/cuda.c bindings/fake_cuda/*/*.c spec/gpu/*.c spec/gpu/*/*.c spec/bindings/fake_cuda/*/*.c)
C_FILES := $(sort $(shell find core bindings spec -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu'))
C_SOURCES := $(filter-out bindings/python/% $(if $(HAVE_CUDA),,$(CUDA_SOURCES)),$(filter %.c,$(C_FILES)))
LUA_FOLDERS := lua policies spec docs core bindings
TOOL := sh .ci/tool.sh $(BUILD)
BIOME = $(TOOL) biome check --config-path=.biome.json --error-on-warnings $(filter %.js %.css,$(ASSETS))
BUSTED = luajit "$$(command -v busted)"

$(BUILD)/spec/core_cases: $(call objects,$(filter-out spec/core/process/%,$(wildcard spec/core/*/*_cases.c))) $(HARNESS) $(CORE_OBJECTS)
$(BUILD)/spec/bench: $(call objects,$(wildcard spec/bench/*.c)) $(HARNESS) $(CORE_OBJECTS)
$(BUILD)/spec/live_job: $(call objects,spec/lua/live/job.c) $(HARNESS) $(CORE_OBJECTS)
$(BUILD)/spec/core_cases $(BUILD)/spec/bench $(BUILD)/spec/live_job:
	@mkdir -p $(@D)
	@$(LINK) $^ $(LIBS) -o $@

# It finds the fake driver through LD_LIBRARY_PATH, and otherwise the real one.
$(BUILD)/spec/cuda_cases: $(call objects,$(wildcard spec/gpu/*.c)) $(HARNESS) $(FAKE_CUDA) $(LIBRARY)
	@mkdir -p $(@D)
	@$(LINK) $(filter %.o,$^) $(BESIDE_LIBRARY) $(FAKE_CUDA) -pthread -o $@

test-programs: all $(BUILD)/spec/core_cases $(BUILD)/spec/live_job $(if $(HAVE_CUDA),$(BUILD)/spec/cuda_cases)

test: test-programs
	@$(PACKAGES) test
	@$(PACKAGES) drivers || true
	@$(BUSTED) $(BUSTED_FLAGS)

gpu-test: all $(BUILD)/spec/cuda_cases
	@sh spec/gpu/run.sh $(BUILD)/spec/cuda_cases

bench: all $(BUILD)/spec/bench
	@luajit spec/bench/operations.lua docs/demo/gpt2.pickle.gz | $(BUILD)/spec/bench speed
	@$(BUILD)/spec/bench history
	@$(BUILD)/spec/bench watching
	@$(BUILD)/spec/bench oom
	@luajit spec/bench/convergence.lua
	@luajit spec/bench/turns.lua
	@$(PACKAGES) drivers
	@/usr/bin/python3 -B spec/bench/reports.py $(PROGRAM)

docs: all
	luajit docs/generate.lua reference >docs/hooks.md
	luajit docs/generate.lua annotations >lua/moonpool/policy/types.lua

format:
	@$(PACKAGES) lint
	@clang-format-14 -i $(C_FILES)
	@$(TOOL) stylua $(LUA_FOLDERS)
	@$(BIOME) --write --linter-enabled=false >/dev/null
	@$(TOOL) ruff format --quiet bindings spec docs

lint: | build-packages
	@$(PACKAGES) lint
	@clang-format-14 --dry-run --Werror $(C_FILES)
	@$(MAKE) -s BUILD=$(BUILD)/strict CFLAGS='-O2 -Werror' $(patsubst %.c,$(BUILD)/strict/obj/%.o,$(C_SOURCES)) 2>&1 | \
	  { ! grep -v '^CC \|jobserver'; }
	@echo $(C_SOURCES) | xargs -n 1 -P "$$(nproc)" sh -c \
	  'out=$$(clang-tidy-14 --quiet "$$@" -- $(SOURCE_FLAGS) 2>&1) || { echo "$$out"; exit 1; }' clang-tidy
	@luajit spec/layers.lua c $(BUILD)/strict/obj
	@luajit spec/layers.lua lua $(TOOL_MODULES)
	@luajit spec/python_layers.lua
	@luacheck --quiet --no-color .
	@$(BIOME) >/dev/null
	@shellcheck .ci/run $(shell find bindings core docs spec .ci -name '*.sh')
	@$(TOOL) stylua --check $(LUA_FOLDERS)
	@$(TOOL) ruff check --quiet bindings spec docs && $(TOOL) ruff format --check --quiet bindings spec docs
	@out=$$($(TOOL) lua-language-server --check . --checklevel=Warning --logpath=$(BUILD)/tools/log) || \
	  { echo "$$out" | tr '\r' '\n' | grep -v '^[ >=]*\([0-9/]*\|Initializing ...\)$$'; exit 1; }
	@echo "The linters found nothing."
