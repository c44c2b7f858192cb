/* Finding NCCL's library when a job first needs it. */
#pragma once

#include "config/base/fault.h"

#define NCCL_LIBRARY "libnccl.so.2"

/* A handle for dlsym, or NULL. */
void *nccl_open_library(struct fault *fault);
