# make fuzz                      every target, FUZZ_SECONDS each, one on each core
# make fuzz FUZZ=ini             one of them
# Each NAME.c here is a target, which starts from seeds/NAME/ and NAME.dict where those exist.
# Its corpus grows in $(BUILD)/fuzz/corpus/NAME/, and a failing input is left in $(BUILD)/fuzz/.

FUZZ ?= $(basename $(notdir $(wildcard tests/fuzz/*.c)))
FUZZ_SECONDS ?= 600

.PHONY: fuzz fuzzers fuzz-runs

FUZZ_BUILD = BUILD=$(BUILD)/fuzz CC=clang SANITIZE=fuzzer-no-link,address,undefined CFLAGS='-O1 -g'

fuzz:
	@scripts/packages.sh install build fuzz
	@$(SUBMAKE) $(FUZZ_BUILD) fuzzers
	@$(SUBMAKE) --output-sync $(FUZZ_BUILD) fuzz-runs

fuzzers: $(FUZZ:%=$(BUILD)/fuzzers/%)
fuzz-runs: $(FUZZ:%=fuzz-run-%)

$(BUILD)/fuzzers/%: $(BUILD)/obj/tests/fuzz/%.o $(LAUNCHER) $(RUNTIME) $(CONFIG)
	@mkdir -p $(@D)
	@$(LINK) -fsanitize=fuzzer $^ $(call libraries,libuv jansson libsodium)

# The other tests' ASAN_OPTIONS leave crashes alone, but here a crash must save its input.
fuzz-run-%: $(BUILD)/fuzzers/%
	@mkdir -p $(BUILD)/corpus/$*
	ASAN_OPTIONS= $< -max_total_time=$(FUZZ_SECONDS) -timeout=20 -print_final_stats=1 \
		-artifact_prefix=$(BUILD)/$*- $(addprefix -dict=,$(wildcard tests/fuzz/$*.dict)) \
		$(BUILD)/corpus/$* $(wildcard tests/fuzz/seeds/$*)
