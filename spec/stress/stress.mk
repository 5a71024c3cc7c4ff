# make soak      the model-based test, for 100 million operations from SEED on
# make sweep     the fault sweep at every call, where `make test` takes samples
# make sanitize  the cases in C and a short model run, under ASan with UBSan and under TSan
# make mutants   plant faults in a copy of the tree, and see what catches each; MUTANTS=WORD picks some

.PHONY: soak sweep sanitize mutants stress-programs

SEED ?= 1000
OBJCOPY ?= objcopy
MODEL := $(BUILD)/spec/model
STRESS_PROGRAMS := $(MODEL) $(BUILD)/spec/sweep_cases $(BUILD)/spec/process_cases

# Copies of the core's objects that call the stand-ins in faults.c, so that the product needs no hooks for tests. The
# fake device keeps the real functions.
FAKE_OBJECTS := $(call objects,$(wildcard core/tools/fake/*.c))
FAULTY_OBJECTS := $(patsubst $(BUILD)/obj/%,$(BUILD)/faulty/%,$(filter-out $(FAKE_OBJECTS),$(CORE_OBJECTS)))
stand_ins = $(foreach name,$(1),$(name)=faulty_$(name))
STAND_INS := $(call stand_ins,malloc calloc realloc reallocarray aligned_alloc free pthread_create)
$(BUILD)/faulty/core/script/vm/budget.o: STAND_INS := realloc=faulty_lua_realloc free=faulty_free
$(BUILD)/faulty/core/script/vm/files.o: STAND_INS += \
  $(call stand_ins,mkdir open write fsync close link rename gzdopen gzfwrite gzclose)
$(BUILD)/faulty/core/alloc/streams/pending.o: STAND_INS += $(call stand_ins,clock_gettime)

$(BUILD)/faulty/%.o: $(BUILD)/obj/%.o spec/stress/stress.mk
	@mkdir -p $(@D)
	@$(OBJCOPY) $(STAND_INS:%=--redefine-sym %) $< $@

CHECKED_JOB := $(call objects,$(patsubst %,spec/stress/%.c,job shadow faults trial)) $(FAULTY_OBJECTS) $(FAKE_OBJECTS)
$(MODEL): $(call objects,$(patsubst %,spec/stress/%.c,model episode shipped wild)) $(CHECKED_JOB)
$(BUILD)/spec/sweep_cases: $(call objects,spec/stress/sweep_cases.c) $(HARNESS) $(CHECKED_JOB)
$(BUILD)/spec/process_cases: $(call objects,spec/core/process/process_cases.c) $(HARNESS) $(CORE_OBJECTS)
$(BUILD)/spec/process_cases: WRAP := -Wl,--wrap=mp_cuda_driver
$(STRESS_PROGRAMS):
	@mkdir -p $(@D)
	@$(LINK) $(WRAP) $^ $(LIBS) -o $@

stress-programs: $(STRESS_PROGRAMS) $(BUILD)/spec/core_cases
test-programs: $(STRESS_PROGRAMS)

soak: $(MODEL)
	@$(MODEL) $(SEED) 20000 5000

sweep: $(BUILD)/spec/sweep_cases
	@$< | SWEEP=all xargs -d '\n' -n 1 $<

ASAN := address,undefined
sanitized = $(MAKE) -s BUILD=$(BUILD)/$(1) CUDA_HOME=/nonexistent DEBUG=1 \
  CFLAGS='-O1 -g1 -fno-omit-frame-pointer -fsanitize=$(2) -fno-sanitize-recover=all' stress-programs

sanitize: | build-packages
	@$(PACKAGES) sanitize
	@+$(call sanitized,asan,$(ASAN))
	@+$(call sanitized,tsan,thread)
	@sh spec/stress/sanitize.sh $(BUILD)/asan $(BUILD)/tsan

mutants: | build-packages
	@$(PACKAGES) sanitize
	@$(PACKAGES) test
	@luajit spec/stress/plant.lua $(BUILD)/mutants '$(MUTANTS)'
