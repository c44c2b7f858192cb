/* Keeps the workers of a former coordinator from changing the run.
 *
 * A job on several machines has one coordinator at a time, whose time in office is a numbered
 * term. A worker cannot just check that its term still lasts, since it may be paused between the
 * check and the act. So each term has a folder, and every change to the run is a rename into or out
 * of that folder (see fenced.h). The next term renames the folder away and removes it, after which
 * the file system itself refuses those renames. Only fence_begin_term makes a term's folder.
 *
 * The folder is .accel-term-N in the run folder. If checkpoints/ exists when the term begins, it
 * gets one of the same name, because it may be a link to another file system.
 *
 * In a term's folder, a name that begins with a dot is work in progress. Anything else is on its
 * way from one name to another, and still has the first. */
#pragma once

#include "config/base/fault.h"
#include "config/base/files.h"

#define TERM_VARIABLE "ACCEL_TERM"
#define LEASE_PREFIX "coordinator."

/* For a launcher that has won `term`, which is 1 or more, before it starts a worker. The file
 * coordinator.TERM must exist by then, and stay. It blocks, and any thread may call it. Once it has
 * succeeded, no worker of an earlier term can change the run. It fails if there is a later term,
 * and does that term no harm, wherever the caller is paused. */
int fence_begin_term(const char *run_folder, uint64_t term, struct fault *fault);
/* Once the term's workers are gone. What they left unfinished moves to checkpoints/, where a job
 * without terms would have left it. A later term is not affected. */
void fence_end_term(const char *run_folder, uint64_t term);
/* Puts a copy in the place of the run folder's file `name`, which a former term may have open. The
 * copy is made in the folder `drafts`. */
int fence_renew_file(const char *run_folder, const char *name, const char *drafts,
                     struct fault *fault);

struct term_name {
    char text[48];
};

struct term_name fence_folder_name(uint64_t term);
/* Whether the run folder has that term, or has ever had it. */
bool fence_knows_term(const char *run_folder, uint64_t term);
/* For the lock's holder in a job without terms: ends any term that a killed job has left. */
int fence_end_all_terms(const char *run_folder, struct fault *fault);
/* Gives back its name to whatever a worker of this term was renaming when it died. */
void fence_undo_renames(const char *run_folder, uint64_t term);
