# Several machines: real Slurm, Open MPI and MPICH, in network namespaces. Needs root.

OPEN_MPI_5 := build/mpi-envs/openmpi5
MPICH := build/mpi-envs/mpich
# They come from conda-forge. Without a client for that, their tests are skipped.
HAS_CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
# The tests wait for most of their time, so each of pytest's processes gets a cluster of its own.
CLUSTERS := 3
MPI_PROGRAMS := $(patsubst tests/cluster/programs/%.c,%,$(wildcard tests/cluster/programs/*.c))

.PHONY: test-cluster cluster-programs
test-cluster:
	@scripts/packages.sh install build data test mpi cluster
	@$(SUBMAKE) cluster-programs $(TORCH_ENV)/ready $(if $(CUDA),standin-programs)
	BUILD='$(BUILD)' TORCH_ENV='$(TORCH_ENV)' $(VENV)/bin/python -m pytest tests/cluster --dist worksteal \
		--tx '$(CLUSTERS)*popen//python=scripts/test-cluster.sh with $(VENV)/bin/python' $(PYTEST_FLAGS)

cluster-programs: all $(TEST_WORKERS) $(VENV)/ready $(MPI_PROGRAMS:%=$(BUILD)/tests/mpi/%) \
	$(if $(HAS_CONDA),$(OPEN_MPI_5)/ready $(MPI_PROGRAMS:%=$(BUILD)/tests/mpich/%))

environments: $(if $(HAS_CONDA),$(OPEN_MPI_5)/ready $(MPICH)/ready)

$(OPEN_MPI_5)/ready:
	@scripts/mpi-env.sh $(@D) 'openmpi=5' && touch $@

# After the other, since two installations would compete for one cache of packages.
$(MPICH)/ready: | $(OPEN_MPI_5)/ready
	@scripts/mpi-env.sh $(@D) mpich mpi4py python=3.12 && touch $@

$(BUILD)/tests/mpi/%: $(BUILD)/obj/tests/cluster/programs/%.o $(TRAINER_INPUTS)
	@mkdir -p $(@D)
	@$(LINK) $(filter %.o,$^) $(subst /../,/../../,$(TRAINER_LIBS)) $(call libraries,ompi-c)

$(BUILD)/tests/mpich/%: tests/cluster/programs/%.c $(wildcard tests/workers/*.h) $(TRAINER_INPUTS) $(MPICH)/ready
	@mkdir -p $(@D)
	@$(LINK) $(LANGUAGE) -isystem $(MPICH)/include $< $(filter %.o,$^) $(subst /../,/../../,$(TRAINER_LIBS)) \
		$(MPICH)/lib/libmpi.so -Wl,-rpath,$(abspath $(MPICH))/lib -Wl,--allow-shlib-undefined -lm
