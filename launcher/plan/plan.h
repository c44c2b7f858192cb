/* The plan: who runs, with what environment. A function of the request, the inherited environment
 * and the hardware; making it starts nothing and writes nothing. */
#pragma once

#include "launcher/base/environment.h"
#include "launcher/base/support.h"
#include "launcher/plan/placement.h"
#include "launcher/plan/program.h"
#include "launcher/system/mpi/linkage.h"
#include <sched.h>

struct plan {
    const struct request *request;
    const struct program *program;
    const char *runtime;
    struct placement placement;
    bool wants_mpi; /* for the program's own use */
    enum mpi_family linked_mpi;
    int workers; /* this launcher's */
    int gpus;
    struct cards *cards;
    int first_gpu;         /* among them, that of the first worker */
    bool isolated;         /* the machine's other tasks have GPUs that this one cannot see */
    cpu_set_t *processors; /* per local rank, or NULL; an empty set leaves it unbound */
    struct environment shared;
    uint8_t *hidden; /* per local rank, a bit for each stream that stays off the console */
    bool needs_logs; /* even if there is no run folder for them */
};

/* What only a running attempt knows. */
struct attempt_facts {
    int number; /* from 0 */
    int port;
    const char *link_name;
    const char *master;    /* node 0's address */
    bool master_has_moved; /* from where launch.master_addr may name it */
    int world;
    int first; /* this launcher's first rank */
    int machine, machines;
};

/* `runtime` is the library to preload, or NULL. Call plan_free even if it fails. */
int plan_make(struct plan *plan, const struct request *request, const struct program *program,
              const char *runtime, struct fault *fault);
void plan_free(struct plan *plan);
/* The most workers that this launcher could be resized to. */
int plan_most_workers(const struct plan *plan);
/* Fails, saying why, if it cannot have that many. */
int plan_check_workers(const struct plan *plan, int workers, struct fault *fault);
/* The descriptors that the launcher needs for that many. */
uint64_t plan_open_files(const struct plan *plan, int workers);
/* Slurm's warning of pre-emption, or 0. */
int plan_warning_signal(const struct plan *plan);
/* The same plan with another number of workers for this launcher. */
int plan_resize(struct plan *plan, const struct plan *old, int workers, struct fault *fault);

/* variables.c */
int variables_choose(struct plan *plan, struct fault *fault);
/* Whether the workers get RANK and its kin. */
bool plan_has_ranks(const struct plan *plan);
/* Adds the variables that differ between ranks or attempts. */
void plan_rank_environment(const struct plan *plan, int local, const struct attempt_facts *facts,
                           struct environment *own);

/* The workers' MASTER_PORT, or 0 if each attempt is to pick one. */
static inline int plan_named_port(const struct plan *plan) {
    return plan->placement.rendezvous_is_master
               ? 0
               : (int)settings_count(&plan->request->settings, LAUNCH_MASTER_PORT);
}

/* devices.c */
/* A worker's place among those of its machine, which other launchers may share. */
struct local_place {
    int rank, size;
    int device; /* its index among the visible GPUs, if there are any */
};
struct local_place plan_local_place(const struct plan *plan, int local);

int devices_find(struct plan *plan, struct fault *fault);
/* With several tasks per machine: the most workers that this one can have. */
int devices_of_task(const struct plan *plan);
/* Once the workers are counted. */
int devices_assign(struct plan *plan, struct fault *fault);
int devices_bind(struct plan *plan, struct fault *fault);
void devices_warn(const struct plan *plan);
/* By UUID, since CUDA may or may not count a card that does not answer. */
void devices_name_sound_cards(struct plan *plan);

/* --dry-run */
void plan_print(const struct plan *plan);
void plan_print_settings(const struct settings *settings);
