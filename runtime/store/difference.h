/* difference.json: the difference between replicas for which the run last went back. It lies in the
 * run folder, so that any later start can tell whether the same one comes again. */
#pragma once

#include "runtime/protocol/run_folder.h"

enum { TENSOR_NAME_BYTES = 256 };

struct difference {
    uint64_t step; /* the last that had been finished */
    int rank;
    int times; /* that the run has gone back for it; 0 if there is none */
    char tensor[TENSOR_NAME_BYTES];
};

/* A file that is missing or makes no sense says that there is none. */
struct difference difference_read(const struct run_folder *folder);
/* A failure costs only another return to the checkpoint, so these two tell of none. */
void difference_write(const struct run_folder *folder, const struct difference *difference);
void difference_forget(const struct run_folder *folder);
