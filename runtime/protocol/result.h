/* Failing with one of the public result codes. Inside the runtime a result is a plain int. */
#pragma once

#include "config/base/fault.h"
#include "runtime/include/accel.h"

#define fail_as(code, ...) (fault_set(__VA_ARGS__), (int)(code))
#define fail_aborted(fault) fail_as(ACCEL_ERROR_PEER, fault, "another worker failed")
#define fail_memory(fault) fail_as(ACCEL_ERROR_MEMORY, fault, "out of memory")
