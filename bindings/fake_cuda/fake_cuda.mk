# The fake GPU behind CUDA's own interfaces.

FAKE_FOLDER := $(BUILD)/lib/moonpool/fake_cuda
FAKE_CUDA := $(FAKE_FOLDER)/libcuda.so.1
FAKE_ALIASES := $(FAKE_FOLDER)/libcuda.so $(FAKE_FOLDER)/libnvidia-ml.so.1

.PHONY: install-fake

# Each function in cuda.h, in all its versions, fails by name unless the fake implements it.
$(BUILD)/obj/unimplemented_driver.o: bindings/fake_cuda/state/unimplemented.h bindings/fake_cuda/fake_cuda.mk $(BUILD)/settings
	@mkdir -p $(@D)
	@for versions in -U -D; do \
	  $(CC) -E -P $${versions}__CUDA_API_VERSION_INTERNAL $(CUDA_HOME)/include/cuda.h; done | \
	  sed -n '/^ *CUresult *$$/{N;s/\n/ /}; s/^ *CUresult  *\(cu[A-Za-z0-9_]*\) *(.*/UNIMPLEMENTED(\1)/p' | sort -u >$(@:.o=.c)
	@$(COMPILE) -include $< -c $(@:.o=.c) -o $@

$(BUILD)/obj/known_cards.o: bindings/fake_cuda/state/cards_to_c.lua bindings/fake_cuda/state/card.h lua/moonpool/cards.lua \
  $(BUILD)/settings
	@mkdir -p $(@D)
	@luajit $< >$(@:.o=.c)
	@$(COMPILE) -include bindings/fake_cuda/state/card.h -c $(@:.o=.c) -o $@

# nodelete: its fork handler, and the imports that point into it, outlive a dlclose. It is preloaded into every
# program of a job, so it carries its unwinder and needs only libc.
$(FAKE_CUDA): $(call objects,$(wildcard bindings/fake_cuda/*/*.c core/tools/fake/*.c)) \
  $(call objects,core/support/array.c core/support/error.c) $(BUILD)/obj/unimplemented_driver.o $(BUILD)/obj/known_cards.o
	@mkdir -p $(@D)
	@$(LINK) -shared -static-libgcc -Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete,-z,defs \
	  -Wl,--version-script=bindings/fake_cuda/hidden.map $^ -pthread -ldl -o $@

# A wheel cannot hold links, and a copy would be a second GPU. So these are empty libraries that depend on the first,
# through which dlsym finds its functions.
$(FAKE_ALIASES): $(FAKE_CUDA)
	@$(LINK) -shared -Wl,-soname,$(@F),-rpath,'$$ORIGIN',--no-as-needed $< -o $@

$(BUILD)/spec/fake_cuda_cases: $(call objects,$(wildcard spec/bindings/fake_cuda/*/*.c) spec/support/harness.c) \
  $(FAKE_CUDA) $(LIBRARY)
	@mkdir -p $(@D)
	@$(LINK) $(filter %.o,$^) $(BESIDE_LIBRARY) $(FAKE_CUDA) -pthread -ldl -o $@

install-fake: $(FAKE_CUDA) $(FAKE_ALIASES)
	install -D -m 755 -t '$(DESTDIR)$(PREFIX)/lib/moonpool/fake_cuda' $^

all: $(if $(HAVE_CUDA),$(FAKE_CUDA) $(FAKE_ALIASES))
test-programs: $(if $(HAVE_CUDA),$(BUILD)/spec/fake_cuda_cases)
install: $(if $(HAVE_CUDA),install-fake)
