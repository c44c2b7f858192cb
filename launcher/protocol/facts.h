/* What an agent knows of one worker, and the coordinator needs in order to speak of it. */
#pragma once

#include "runtime/protocol/board.h"

struct worker_facts {
    int32_t pid;
    int32_t runtime_pid;      /* the process that joined, which may be behind a wrapper; or 0 */
    int32_t status;           /* from waitpid, once it has exited */
    int32_t start_error;      /* an errno, if it never ran */
    int32_t stopped_by;       /* a signal, while it is stopped */
    int32_t error_code;       /* from its runtime */
    int32_t mpi_abort_status; /* 0 unless it has called MPI_Abort */
    uint32_t peak_mib;        /* of memory, once it has exited */
    enum phase phase;         /* as its link closed, or as the attempt began to fail */
    enum stage stage;         /* as its link closed */
    uint64_t step;            /* likewise */
    bool exited;
    bool terminated; /* by us */
    bool killed_for_memory;
    bool released;    /* it left the loop because another worker failed */
    bool in_mpi;      /* between MPI_Init and MPI_Finalize */
    bool began_mpi;   /* it has called MPI_Init */
    bool mpi_overdue; /* MPI's start has outlasted its deadline in this worker */
};

/* The process that the user would call the worker. */
static inline int facts_pid(const struct worker_facts *facts) {
    return facts->runtime_pid ? facts->runtime_pid : facts->pid;
}
