# make bench             accel beside its peers; takes an hour and a half, and wants root and a quiet machine
# make bench ONLY=name   one row; fails if that misses its target

BENCH_PROGRAMS := $(addprefix $(BUILD)/tests/bench/,synthetic allreduce limits)

.PHONY: bench
bench:
	@scripts/packages.sh install build data mpi bench cluster
	@$(SUBMAKE) all $(BENCH_PROGRAMS) $(addprefix $(BUILD)/tests/,mishap faulty_disk) $(TORCH_ENV)/ready
	@BUILD='$(BUILD)' TORCH_ENV='$(TORCH_ENV)' PYTHONPATH=tests $(TORCH_ENV)/bin/python -B -m bench $(ONLY)

$(BUILD)/tests/bench/synthetic: NEEDS = $(subst /../,/../../,$(TRAINER_LIBS))
$(BUILD)/tests/bench/allreduce: NEEDS = $(call libraries,ompi-c)
$(BUILD)/tests/bench/limits: NEEDS = $(call libraries,openblas)
$(BENCH_PROGRAMS): $(BUILD)/tests/bench/%: $(BUILD)/obj/tests/bench/%.o $(TRAINER_INPUTS)
	@mkdir -p $(@D)
	@$(LINK) $< $(NEEDS)
