# make              the program and the library, under build/
# make demo         replay a bundled job under PyTorch's rules and under a short policy
# make install      under PREFIX (and DESTDIR)
# make wheel        the Python package, under build/dist/
#
# make test         the specs; BUSTED_FLAGS=--filter=WORD picks some
# make test-torch   the tests under real PyTorch, on the fake GPU; TORCH=2.16.0 picks the version
# make test-slow    more of those, which do not fit in CI's time
# make test-neighbours  vLLM, TRL, DeepSpeed, bitsandbytes and diffusers on the fake GPU, under both allocators
# make DEBUG=1 ...  the same, with assertions of each function's locks and invariants
# make test-pythons the reader of Python's stacks, on each Python that it knows; PYTHONS=3.14.2t picks some
# make cuda-headers the cuda.h of each release of CUDA, against which `make test` then checks the back end
# make lint         formatters, linters and the type checker; `make format` fixes the layout
# make docs         rewrite the files that come from the hook schema
# make sanitize, soak, sweep, mutants, fuzz, search  the deeper tests; docs/contributing.md describes them
#
# make bench        speed and scaling, on the fake device
# make bench-torch  memory and speed beside PyTorch's allocator; TRACES=... names snapshots of your own
# make bench-accuracy  the fake GPU's peaks beside those that others measured on real ones
# make bench-machines  what fit takes for 64 and 1,024 ranks; BENCH_FLAGS=--torchtitan=CLONE adds its published runs
# make bench-cures  what fit foretells of each change, beside a run with that change made
# make bench-share  four jobs on one card, and what an ask costs
# make bench-values what values cost a job on the fake GPU
# make gpu-test     the cases in C that need a real GPU
# make gpu-bundle   every check that needs a GPU, in one folder to copy there

PREFIX ?= /usr/local
# Some shells leave the ~ in PREFIX=~/.local as it is.
override PREFIX := $(patsubst ~/%,$(HOME)/%,$(if $(filter ~,$(PREFIX)),$(HOME),$(PREFIX)))
BUILD ?= build
CFLAGS ?= -O2 -g
override CPPFLAGS += $(if $(DEBUG),-DMP_DEBUG)
CUDA_HOME ?= $(patsubst %/include/cuda.h,%,$(firstword $(wildcard $(addsuffix /include/cuda.h, \
  $(CUDA_PATH) /usr/local/cuda /opt/cuda /usr))))

VERSION := $(shell sed -n 's/.*MOONPOOL_VERSION "\(.*\)"/\1/p' core/include/moonpool.h)
SONAME := libmoonpool.so.1
HAVE_CUDA := $(wildcard $(CUDA_HOME)/include/cuda.h)
PACKAGES := sh core/packages.sh

# Expanded late: the packages may be installed by this very run.
LUA_CFLAGS = $(patsubst -I%,-isystem %,$(shell pkg-config --cflags luajit))
LUA_LIBS = $(shell pkg-config --libs luajit)
LIBS = $(LUA_LIBS) -l:liblua5.1-cjson.so.0 -lz -ldl -pthread
WARNINGS := -Wall -Wextra -Wshadow -Wstrict-prototypes -Wmissing-prototypes -Wformat=2 -Wundef -Wvla \
  -Wno-unused-parameter -Wno-missing-field-initializers -Wno-format-nonliteral
SOURCE_FLAGS = -std=gnu11 -D_GNU_SOURCE -Icore -Icore/include -iquote . $(LUA_CFLAGS) $(WARNINGS) \
  $(if $(HAVE_CUDA),-isystem $(CUDA_HOME)/include)
COMPILE = $(CC) $(SOURCE_FLAGS) -fPIC -fvisibility=hidden -pthread -MMD -MP $(CPPFLAGS) $(CFLAGS)
LINK = $(CC) $(CFLAGS) $(LDFLAGS)
BESIDE_LIBRARY := -L$(BUILD)/lib -lmoonpool -Wl,-rpath,'$$ORIGIN/../lib'

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(1))
CORE := $(filter-out core/device/$(if $(HAVE_CUDA),cuda_absent,cuda).c,$(sort $(shell find core -name '*.c')))
MODULES := $(sort $(shell find lua -name '*.lua'))
# A job loads neither core/tools nor these.
TOOL_MODULES := $(filter $(addprefix lua/moonpool/,cli/% doctor/% fit/% overlay/% repl/% replay/% tune/% live/init.lua \
  live/source.lua cards.lua files.lua launch.lua native.lua terminal.lua spec.lua policy/exercise.lua \
  report/assets.lua report/folder.lua snapshot/init.lua snapshot/file.lua snapshot/pickle.lua \
  snapshot/save.lua),$(MODULES))
JOB_OBJECTS := $(call objects,$(filter-out core/tools/%,$(CORE))) $(BUILD)/obj/embedded_job.o
TOOL_OBJECTS := $(call objects,$(filter $(addprefix core/tools/,fake/% module/% reader/% tracer/%),$(CORE))) \
  $(BUILD)/obj/embedded_tool.o
CORE_OBJECTS := $(JOB_OBJECTS) $(TOOL_OBJECTS)
POLICIES := $(sort $(wildcard policies/*.lua))
ASSETS := $(sort $(wildcard lua/moonpool/report/assets/*))
EMBEDDED := $(MODULES) $(POLICIES) $(ASSETS)
PROGRAM := $(BUILD)/bin/moonpool
LIBRARY := $(BUILD)/lib/libmoonpool.so
LUA_MODULE := $(BUILD)/lib/moonpool/native.so
DOCTOR_PROBE := $(BUILD)/lib/moonpool/doctor_probe

.PHONY: all demo install clean build-packages FORCE
.DELETE_ON_ERROR:

all: $(PROGRAM) $(LIBRARY) $(LUA_MODULE) $(DOCTOR_PROBE)
ifeq ($(HAVE_CUDA),)
	@echo "No cuda.h was found, so the CUDA back end was left out; all else is built. Set CUDA_HOME to add it." >&2
endif

# Only these goals may install system packages. Any other, plain `make` and pip's included, prints the command.
DEVELOPER_GOALS := demo test test-% lint lint-% docs sanitize soak sweep mutants search fuzz fuzz-% bench bench-% gpu-% wheel

build-packages:
	@$(PACKAGES) $(if $(filter $(DEVELOPER_GOALS),$(MAKECMDGOALS)),,--check) build

# Changes when the toolkit, the flags or the list of embedded files does.
$(BUILD)/settings: FORCE | build-packages
	@mkdir -p $(@D)
	@now='$(HAVE_CUDA) $(CC) $(CPPFLAGS) $(CFLAGS) $(LDFLAGS) $(EMBEDDED)'; \
	  printf '%s\n' "$$now" | cmp -s - $@ || printf '%s\n' "$$now" >$@

$(BUILD)/obj/%.o: %.c $(BUILD)/settings Makefile
	@mkdir -p $(@D)
	@echo "CC $<" >&2
	@$(COMPILE) -c $< -o $@

$(BUILD)/obj/embedded_job.o: $(filter-out $(TOOL_MODULES),$(EMBEDDED))
$(BUILD)/obj/embedded_tool.o: $(TOOL_MODULES)
$(BUILD)/obj/embedded_job.o $(BUILD)/obj/embedded_tool.o: $(BUILD)/obj/embedded_%.o: core/script/vm/embed.lua $(BUILD)/settings
	@mkdir -p $(@D)
	@luajit $< $* $(filter $(EMBEDDED),$^) >$(@:.o=.c)
	@$(COMPILE) -c $(@:.o=.c) -o $@

# nodelete: the fork handlers and the process's allocator outlive a dlclose.
$(LIBRARY): $(JOB_OBJECTS)
	@mkdir -p $(@D)
	@echo "LINK $@" >&2
	@$(LINK) -shared -Wl,-soname,$(SONAME) -Wl,-z,nodelete $^ $(LIBS) -o $(@D)/$(SONAME)
	@ln -sf $(SONAME) $@

# The tools drive allocators of their own, on fake devices, so each has its own copy of the core.
FAKE_ONLY := $(filter-out $(BUILD)/obj/core/process/% $(BUILD)/obj/core/device/cuda%,$(CORE_OBJECTS))

$(PROGRAM): $(call objects,core/tools/main.c) $(FAKE_ONLY)
	@mkdir -p $(@D)
	@$(LINK) $^ $(LIBS) -Wl,-rpath,'$$ORIGIN/../lib' -o $@

$(LUA_MODULE): $(FAKE_ONLY) core/tools/module/exports.map
	@mkdir -p $(@D)
	@$(LINK) -shared -Wl,-z,nodelete,--version-script=$(filter %.map,$^) $(filter %.o,$^) $(LIBS) -o $@

$(DOCTOR_PROBE): $(call objects,core/tools/doctor_probe.c $(filter core/device/% core/support/%,$(CORE)))
	@mkdir -p $(@D)
	@$(LINK) $^ -ldl -pthread -o $@

demo: all
	@sh docs/demo/run.sh $(PROGRAM)

install: all
	install -D -m 755 $(PROGRAM) '$(DESTDIR)$(PREFIX)/bin/moonpool'
	install -D -m 755 $(BUILD)/lib/$(SONAME) '$(DESTDIR)$(PREFIX)/lib/$(SONAME)'
	ln -sf $(SONAME) '$(DESTDIR)$(PREFIX)/lib/libmoonpool.so'
	install -D -m 755 $(LUA_MODULE) '$(DESTDIR)$(PREFIX)/lib/moonpool/native.so'
	install -D -m 755 $(DOCTOR_PROBE) '$(DESTDIR)$(PREFIX)/lib/moonpool/doctor_probe'
	install -D -m 644 core/include/moonpool.h '$(DESTDIR)$(PREFIX)/include/moonpool.h'
	install -D -m 644 -t '$(DESTDIR)$(PREFIX)/share/moonpool/policies' $(POLICIES)
	@for module in $(MODULES:lua/%=%); do \
	  install -D -m 644 "lua/$$module" '$(DESTDIR)$(PREFIX)/share/lua/5.1/'"$$module" || exit; done
	mkdir -p '$(DESTDIR)$(PREFIX)/lib/pkgconfig'
	sed -e 's|@PREFIX@|$(abspath $(PREFIX))|' -e 's|@VERSION@|$(VERSION)|' core/moonpool.pc.in \
	  >'$(DESTDIR)$(PREFIX)/lib/pkgconfig/moonpool.pc'
	@[ -n '$(DESTDIR)' ] || [ '$(PREFIX)' != /usr/local ] || ldconfig || true

clean:
	rm -rf $(BUILD)

include bindings/fake_cuda/fake_cuda.mk
include bindings/python/python.mk
include bindings/python/packages.mk
include spec/checks.mk
include spec/fuzz/fuzz.mk
include spec/stress/stress.mk

-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
