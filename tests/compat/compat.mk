# Earlier releases against today's code. releases.txt names their commits, one a line.

RELEASES := $(patsubst %,build/releases/%/ready,$(file <tests/compat/releases.txt))
RELEASE_PROGRAMS := all $(addprefix build/tests/,logging mishap tabular)

.PHONY: test-compat compat-programs

# The groups keep a script's tests in one process, where they share the release's unbroken run.
test-compat:
	@scripts/packages.sh install build data test compat
	@$(SUBMAKE) compat-programs
	BUILD='$(BUILD)' TORCH_ENV='$(TORCH_ENV)' $(VENV)/bin/python -m pytest tests/compat -n $(JOBS) \
		--dist loadgroup $(PYTEST_FLAGS)

compat-programs: all $(RELEASES) $(VENV)/ready $(TORCH_ENV)/ready

# A release is built by its own Makefile, and cannot be mended if a newer compiler warns about it.
build/releases/%/ready: tests/compat/compat.mk
	@git cat-file -e '$*^{commit}' 2>/dev/null || { \
		echo "make test-compat builds release $* from git's history, which lacks that commit here." \
			"Use a full clone, or run: git fetch --unshallow" >&2; exit 1; }
	@echo "Building release $* in $(@D)"
	@rm -rf $(@D) && mkdir -p $(@D)
	@git archive -o $(@D)/sources.tar $* && tar -xf $(@D)/sources.tar -C $(@D) && rm $(@D)/sources.tar
	@$(MAKE) -C $(@D) BUILD=build CUDA= SANITIZE= WERROR= $(RELEASE_PROGRAMS) >$(@D)/build.log 2>&1 \
		|| { tail -n 40 $(@D)/build.log >&2; exit 1; }
	@touch $@
