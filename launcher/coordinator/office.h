/* What a coordinator holds in the run folder: the lock, on several machines the lease, and its open
 * records. A program that does not use the runtime gets no folder unless asked for, so an office
 * may be opened late, or never.
 *
 * The functions that open one wait for the disk. Errands keep it alive with a reference. */
#pragma once

#include "launcher/base/console.h"
#include "launcher/plan/plan.h"
#include "launcher/policy/lease.h"
#include "runtime/protocol/run_folder.h"

struct office {
    int references;
    struct path name;   /* of the folder; empty for a new one under accel-runs/ */
    struct lease lease; /* whose term is 0 for a job that has none */
    bool resumes;       /* there was a checkpoint at the start */
    int next_log_number;
    char predecessor[HOST_BYTES]; /* the host of the last term, for a successor; or empty */

    bool is_open;
    struct run_folder folder;
    int events_fd, timings_fd;
    struct fault lock_warning, mailbox_warning; /* empty if all is well */
};

enum { OFFICE_FAILED = -1, OFFICE_HELD = -2 };

/* For the launcher that begins a job, listening at `address`: a closed office. */
struct office *office_plan(const struct plan *plan, const struct endpoint *address);
/* Opens it if the folder is named, or on several machines if it exists. OFFICE_HELD if this job has
 * a coordinator already, whose lease is then in `lease`. */
int office_begin(struct office *office, const struct plan *plan, struct fault *fault);
/* For one that office_begin has left closed. Returns the open office, or NULL. */
struct office *office_open_late(const struct office *closed, struct fault *fault);
/* For a successor: takes the term after that of `stale`. OFFICE_HELD if another has been quicker.
 * `*office` is NULL unless it succeeds. */
int office_claim(struct office **office, const struct plan *plan, const char *folder,
                 const struct lease *stale, const struct endpoint *address, struct fault *fault);

struct office *office_keep(struct office *office);
/* Accepts NULL. On the loop, the `console` closes the files, after the lines that it has queued
 * for them. Elsewhere it is NULL. */
void office_release(struct office *office, struct console *console);

/* Opens events.jsonl or timings.jsonl. Returns -1 with errno set on failure. */
int office_open_record(const struct run_folder *folder, const char *name);
