# The tests and linters. Included by the Makefile.

VENV := build/venv
TORCH_ENV := build/torch-env
PYTEST_FLAGS ?=
# Which of the tests in tests/e2e run, by the markers in pytest.ini.
E2E_MARKS := not mpi
# These tests spend a third of their time waiting, so more of them run at once than there are cores.
E2E_JOBS = $(shell expr $(JOBS) + 1)
TEST_WORKERS := $(patsubst tests/workers/%.c,$(BUILD)/tests/%,$(wildcard tests/workers/*.c))
UNIT := $(call objects,$(wildcard tests/unit/*.c))
EXAMPLE_MODELS := $(call objects,$(filter-out %/train.c,$(wildcard examples/*/*.c)))

# Without these a sanitizer's report would not fail a test. ASan's handlers would take the crashes
# whose reports are under test.
export ASAN_OPTIONS := abort_on_error=1:handle_segv=0:allocator_may_return_null=1
export LSAN_OPTIONS := suppressions=$(CURDIR)/tests/leaks.txt:print_suppressions=0
export UBSAN_OPTIONS := halt_on_error=1:abort_on_error=1:print_stacktrace=1
export TSAN_OPTIONS := halt_on_error=1:abort_on_error=1

.PHONY: test test-programs test-unit test-e2e test-mpi test-asan test-tsan lint format

test:
	@scripts/packages.sh install build data test
	@$(SUBMAKE) test-programs
	@$(MAKE) --no-print-directory test-unit test-e2e

test-programs: all $(TEST_WORKERS) $(BUILD)/tests/unit

test-unit: $(BUILD)/tests/unit
	$(BUILD)/tests/unit --jobs $(JOBS)

test-e2e: all $(TEST_WORKERS) $(VENV)/ready
	BUILD='$(BUILD)' $(VENV)/bin/python -m pytest tests/e2e -n $(E2E_JOBS) -m '$(E2E_MARKS)' $(PYTEST_FLAGS)

test-mpi:
	@scripts/packages.sh install build data test mpi
	@$(SUBMAKE) test-programs
	@$(MAKE) --no-print-directory E2E_MARKS=mpi test-e2e

# Without CUDA, so that this is also the test of a build that lacks the toolkit.
test-asan: $(LIBRARY)
	@scripts/packages.sh install mpi
	@$(SUBMAKE) CUDA= BUILD=build/asan SANITIZE=address,undefined CFLAGS='-O1 -g' test-programs
	@$(MAKE) --no-print-directory CUDA= BUILD=build/asan SANITIZE=address,undefined CFLAGS='-O1 -g' \
		E2E_MARKS='not heavy' test-unit test-e2e

# Without address randomisation, of which new kernels have more than older sanitizers allow for.
test-tsan: $(LIBRARY)
	@setarch -R $(SUBMAKE) BUILD=build/tsan SANITIZE=thread CFLAGS='-O1 -g' \
		E2E_MARKS=threads test-e2e

$(VENV)/ready: tests/requirements.txt
	@echo "Installing the tests' Python packages into $(VENV)"
	@python3 -m venv $(VENV) && $(VENV)/bin/python -m pip install -q -r $< && touch $@

$(VENV)/linters: $(VENV)/ready
	@$(VENV)/bin/python -m pip install -q 'ruff==0.14.*' && touch $@

$(BUILD)/tests/%: $(BUILD)/obj/tests/workers/%.o $(TRAINER_INPUTS)
	@mkdir -p $(@D)
	@$(LINK) $(filter %.o,$^) $(TRAINER_LIBS) -ldl

$(BUILD)/tests/exchange $(BUILD)/tests/sizes: $(BUILD)/tests/%: $(BUILD)/obj/tests/workers/%.o $(RUNTIME) $(CONFIG)
	@mkdir -p $(@D)
	@$(LINK) $^ $(call libraries,jansson)

$(BUILD)/tests/term: $(BUILD)/obj/tests/workers/term.o $(SHARED) $(CONFIG)
	@mkdir -p $(@D)
	@$(LINK) $^ -lm -ldl

$(BUILD)/tests/crowd: $(BUILD)/obj/tests/workers/crowd.o $(LAUNCHER) $(SHARED) $(CONFIG)
	@mkdir -p $(@D)
	@$(LINK) $^ $(call libraries,libuv jansson libsodium)

# Criterion's macros do not meet our warnings.
$(UNIT): EXTRA_CFLAGS := -Wno-pedantic -Wno-conversion -Wno-missing-prototypes -Wno-format-nonliteral \
	-Wno-missing-field-initializers
$(BUILD)/tests/unit: $(UNIT) $(LAUNCHER) $(RUNTIME) $(CONFIG) $(EXAMPLE_MODELS)
	@mkdir -p $(@D)
	@$(LINK) $^ $(call libraries,criterion libuv jansson libsodium openblas zlib libxxhash)

sources = $(shell git ls-files --cached --others --exclude-standard $(1))
TIDIED = $(patsubst %.c,$(BUILD)/tidy/%.ok, \
	$(filter-out $(if $(CUDA),,$(CUDA_SOURCES) tests/gpu/%),$(wildcard $(call sources,'*.c'))))

lint: $(VENV)/linters
	@scripts/packages.sh install build test mpi lint
	scripts/check-includes.sh
	clang-format --dry-run --Werror $$(git ls-files '*.c' '*.h' '*.cu' '*.cuh')
	shellcheck $$(git ls-files '*.sh' '*.bash') .ci/run
	$(VENV)/bin/ruff check --quiet --no-cache
	$(VENV)/bin/ruff format --quiet --no-cache --diff
	@$(SUBMAKE) --keep-going tidy
	@scripts/check-calls.sh $(LAUNCHER)

.PHONY: tidy
tidy: $(if $(filter tidy,$(MAKECMDGOALS)),$(TIDIED))

# clang-tidy is quicker if malloc uses huge pages and keeps what is freed. The PyTorch tests are not.
KEEPING_MALLOC := glibc.malloc.hugetlb=1:glibc.malloc.top_pad=67108864
KEEPING_MALLOC := $(KEEPING_MALLOC):glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=268435456
tidy: export GLIBC_TUNABLES := $(KEEPING_MALLOC)

$(BUILD)/tidy/%.ok: %.c $(BUILD)/obj/%.o .clang-tidy
	@mkdir -p $(@D)
	@clang-tidy --quiet $< -- $(LANGUAGE) $(INCLUDES) -isystem $(NVML_HEADER) >$@.log 2>&1 || { cat $@.log; exit 1; }
	@touch $@

format: $(VENV)/linters
	@clang-format -i $(wildcard $(call sources,'*.c' '*.h' '*.cu' '*.cuh'))
	$(VENV)/bin/ruff format --quiet --no-cache

include $(wildcard tests/*/*.mk)

# What lint and the later suites would otherwise stop to fetch. .ci/run does that meanwhile.
.PHONY: linters environments
linters: $(VENV)/linters $(if $(CUDA),$(NVML_HEADER)/nvml.h)
environments: $(TORCH_ENV)/ready $(MANAGED_ENVS) $(INSTALL_ENVS)

# The tests that kill workers at random moments, at a length that does not fit into CI.
.PHONY: test-kills
test-kills: test-programs standin-programs $(TORCH_ENV)/ready $(MANAGED_ENVS) $(VENV)/ready
	KILLS_IN_FULL=1 BUILD='$(BUILD)' TORCH_ENV='$(TORCH_ENV)' $(VENV)/bin/python -m pytest \
		tests/e2e tests/gpu tests/torch -m kills -rP $(PYTEST_FLAGS)
