# Finds the optional parts: MPI, CUDA with NCCL, and the examples' libraries. FEATURES has a quoted
# line for each of the first two, which says where it was found or why it was not.

# conda-forge's pkg-config would look under PREFIX, which here is where to install.
PKG_CONFIG := env -u PREFIX pkg-config
has = $(shell $(PKG_CONFIG) --exists $(1) 2>/dev/null && echo $(1))
folders_with = $(patsubst %/$(1),%,$(wildcard $(addsuffix /$(1),$(2))))
# The flags to search folders for headers. A conda environment's has an iconv.h that would hide
# libc's, so such a folder is searched last.
search = $(foreach folder,$(1),$(if $(wildcard $(folder)/iconv.h),-idirafter,-isystem) $(folder))

EXAMPLE_PACKAGES := $(call has,openblas zlib)
NO_EXAMPLES := 'Examples: no, they need OpenBLAS and zlib (libopenblas-dev, zlib1g-dev)'

# MPI is loaded only by the jobs that need it.
ifeq ($(call has,ompi-c),)
MPI_REPORT := no, pkg-config finds no Open MPI (ompi-c.pc; libopenmpi-dev)
else ifneq ($(call has,pmix),)
MPI_PACKAGES := ompi-c pmix
else
MPI_REPORT := no, there is Open MPI but pkg-config finds no PMIx (pmix.pc; libpmix-dev)
endif
MPI_REPORT ?= yes, Open MPI $(shell $(PKG_CONFIG) --modversion ompi-c)

# So is CUDA. CUDA is the toolkit's folder, and NCCL the folder of nccl.h; `make CUDA=` leaves both
# out. Installing keeps the build's choice, since sudo has a PATH and variables of its own.
CUDA_CHOICE := $(BUILD)/cuda-choice
NCCL_CHOICE := $(BUILD)/nccl-choice
ifneq ($(and $(filter install,$(MAKECMDGOALS)),$(wildcard $(CUDA_CHOICE))),)
CUDA ?= $(file <$(CUDA_CHOICE))
NCCL_BEFORE := $(file <$(NCCL_CHOICE))
NO_TOOLKIT := the build that is being installed was made without it
endif
NO_TOOLKIT := $(or $(NO_TOOLKIT),$(if $(filter undefined,$(origin CUDA)),nvcc is not in PATH,CUDA= leaves it out))
CUDA ?= $(patsubst %/bin/nvcc,%,$(realpath $(shell command -v nvcc)))

PYTHON ?= python3
NCCL_FOLDERS = $(NCCL_BEFORE) $(NCCL_INCLUDE_DIR) $(addsuffix /include,$(NCCL_HOME) $(NCCL_ROOT) $(EBROOTNCCL)) \
	$(subst :, ,$(CPATH):$(C_INCLUDE_PATH)) $(addsuffix /include,$(CUDA) $(CONDA_PREFIX) /usr)
NCCL_WHEELS = $(addsuffix /nvidia/nccl/include,$(shell $(PYTHON) 2>/dev/null -c \
	'import site; print(*site.getsitepackages(), site.getusersitepackages())'))
NCCL := $(and $(CUDA),$(firstword \
	$(or $(call folders_with,nccl.h,$(NCCL_FOLDERS)),$(call folders_with,nccl.h,$(NCCL_WHEELS)))))

ifeq ($(CUDA),)
CUDA_REPORT := no, $(NO_TOOLKIT)
else ifneq ($(words $(wildcard $(CUDA)/bin/nvcc $(CUDA)/include/cuda.h)),2)
CUDA_REPORT := no, $(CUDA) lacks bin/nvcc or include/cuda.h; name the toolkit with CUDA=DIR
else ifeq ($(NCCL),)
CUDA_REPORT := no, there is a toolkit in $(CUDA) but no nccl.h; name NCCL with NCCL_HOME=DIR
else
CUDA_REPORT := yes, $(CUDA), with nccl.h from $(NCCL)
NCCL_LIBRARIES := $(firstword $(call folders_with,libnccl.so.2,$(addprefix $(dir $(NCCL:/=)),lib lib64)) $(CUDA)/lib64)
CUDA_FLAGS := $(call search,$(filter-out $(CUDA)/include,$(NCCL))) -idirafter $(CUDA)/include \
	-DNCCL_FOLDER_OF_BUILD='"$(NCCL_LIBRARIES)"'
endif
ifndef CUDA_FLAGS
override CUDA :=
endif

FEATURES = 'MPI: $(MPI_REPORT)' 'CUDA: $(CUDA_REPORT)'
