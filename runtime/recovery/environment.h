/* What the same bits also depend on: the program, its libraries, the processor and the threads. */
#pragma once

#include <jansson.h>

#include "config/base/buffer.h"

/* The key under which accel_fingerprint_data adds to it. */
#define DATA_FINGERPRINT "the data set's fingerprint"

/* An object of what -> identity, or NULL if memory runs out. */
json_t *environment_record(void);

/* Appends a phrase on what differs, or nothing. A library that only one side has loaded is no
 * difference, since programs load them at different times. */
void environment_compare(json_t *then, json_t *now, struct buffer *differences);
