/* The run folder, and the locks that keep a second job out of it. The lock on accel.lock is seen by
 * other machines too. The lock on the folder itself outlasts the removal of that file. */
#pragma once

#include "config/base/fault.h"
#include "config/base/files.h"

#define RUNS_FOLDER "accel-runs"
#define LOCK_FILE "accel.lock"
#define MEMBERS_FILE ".accel-members"
#define EVENTS_FILE "events.jsonl"
#define METRICS_FILE "metrics.jsonl"
#define TIMINGS_FILE "timings.jsonl"
#define CHECKPOINTS_FOLDER "checkpoints"
#define LATEST_LINK CHECKPOINTS_FOLDER "/latest"

struct run_folder {
    struct path path;  /* absolute, since a program may change its directory */
    struct path shown; /* as the user would type it */
    int fd;            /* of the folder itself, by which it is found again after a move */
    int lock_fd;
    bool is_leased; /* the lock's holder has a lease, so a successor may take the lock away */
};

#define NO_RUN_FOLDER ((struct run_folder){.fd = -1, .lock_fd = -1})

/* Makes and locks `named`, or with NULL a new folder under accel-runs/. `warning` is left empty
 * unless there is something to tell the user. */
int run_folder_open(struct run_folder *folder, const char *named, struct fault *warning,
                    struct fault *fault);
/* The same for a job with a lease, which may follow a coordinator whose members still live. */
int run_folder_open_leased(struct run_folder *folder, const char *named, struct fault *warning,
                           struct fault *fault);
/* Without the lock, for the machines other than node 0. */
int run_folder_visit(struct run_folder *folder, const char *named, struct fault *fault);
/* For a worker, whose launcher has given it the `path`. */
int run_folder_hold(struct run_folder *folder, struct fault *fault);
void run_folder_close(struct run_folder *folder);

enum { RUN_FOLDER_UNREACHABLE = -1, RUN_FOLDER_REMOVED = -2 };

/* Where the folder is now, which is `path` unless somebody has moved it. Any thread may ask. */
int run_folder_locate(const struct run_folder *folder, struct path *now, struct fault *fault);

/* Whether `name` in the folder has ceased to be the file that is open as `fd`. */
bool run_folder_has_lost(const struct run_folder *folder, const char *name, int fd);
/* Makes and locks accel.lock again, for the lock's holder once the folder has lost that file. */
void run_folder_restore_lock(const struct run_folder *folder);

/* Says in accel.lock whether its holder has a lease. With one, it gives up the lock on the folder
 * itself, which no successor could take away. */
void run_folder_mark_leased(struct run_folder *folder, bool is_leased);
/* Whether accel.lock says so. */
bool run_folder_is_leased(const struct run_folder *folder);
/* Fails, naming the holder, if a job without a lease has the lock. */
int run_folder_check_takeover(const struct run_folder *folder, struct fault *fault);
/* Puts a new accel.lock, locked, in the place of the old. It is made at `draft`, in the folder. */
int run_folder_seize_lock(struct run_folder *folder, const char *draft, struct fault *fault);

/* While a job is between two coordinators, nobody has accel.lock. So its other launchers share a
 * lock on MEMBERS_FILE, which goes with the verdict. Returns the descriptor that holds it, or -1.
 */
int run_folder_enrol(const struct run_folder *folder);
bool run_folder_has_members(const char *path);

/* Whether there is a checkpoints/step-N, sound or not, in the run folder at `path`. */
bool run_folder_has_checkpoint(const char *path);

/* The first free "PATH.LABEL-N". */
struct path aside_name(const char *path, const char *label);
/* Renames `path` to that name. Returns -1 with errno set on failure. */
int move_aside(const char *path, const char *label, struct path *moved);
