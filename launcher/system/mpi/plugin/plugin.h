/* All that the launcher asks of libpmix. It lives in a library of its own, loaded on demand, so
 * that one build runs on machines with and without PMIx. */
#pragma once

#include "config/base/fault.h"

#define PMIX_PLUGIN "libexec/accel/pmix.so"
#define PMIX_PLUGIN_SYMBOL "accel_pmix_plugin"

/* A fence that this node's ranks have all reached. Opaque to the launcher. */
struct fence;

enum rank_news { RANK_INITIALISED, RANK_FINALISED, RANK_ABORTED };

/* These arrive on PMIx's own thread. */
struct pmix_calls {
    void (*on_fence)(void *context, const char *name, struct fence *fence, const void *data,
                     size_t size);
    void (*on_news)(void *context, const char *name, int rank, enum rank_news news, int status);
    void *context;
};

/* One attempt's ranks. */
struct pmix_world {
    const char *name;
    const char *folder;
    const int *counts; /* of ranks, per node */
    int nodes, node;
};

struct pmix_plugin {
    int (*start)(const char *folder, const char *host, const struct pmix_calls *, struct fault *);
    int (*add_world)(const struct pmix_world *, struct fault *);
    /* Gives the rank's "NAME=value" variables; the array and its strings are to be freed. */
    int (*add_rank)(const char *name, int rank, char ***variables, struct fault *);
    /* `data` is every node's, end to end; NULL fails the fence. */
    void (*finish_fence)(struct fence *, const void *data, size_t size);
    void (*remove_world)(const char *name);

    /* As a client of mpirun's server: gives every rank the `text` of rank 0. */
    int (*share)(char *text, size_t room, struct fault *);
};
