/* Where this machine has the run folder and the logs. A program that does not use the runtime gets
 * neither unless asked for. Somebody may move the folder at any time, so it is held open, and found
 * again wherever a stale path would do harm. Every function here waits for the disk. */
#pragma once

#include "launcher/plan/plan.h"
#include "runtime/protocol/run_folder.h"

struct site {
    struct run_folder folder;            /* whose fd is -1 until there is one */
    struct path log_root, real_log_root; /* as shown, and resolved; empty without logs */
    int next_log_number;
    int log_number; /* of the current attempt, or -1 while it has no logs */
};

/* Makes what the settings name. `temporary` says whether the logs have had to go to TMPDIR. */
int site_open(struct site *site, const struct plan *plan, bool *temporary, struct fault *fault);
/* Enters the folder `name`, unless that is empty or the site has its folder, and follows a move. */
int site_find(struct site *site, const char *name, struct fault *fault);
/* Makes the folder for an attempt's logs: that of `number`, or with -1 the next free one. Returns
 * -1 with errno set on failure. */
int site_make_log_folder(struct site *site, int number);
/* This one does not wait. It is empty if the attempt has no logs. */
struct path site_log_folder(const struct site *site);
