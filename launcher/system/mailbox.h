/* How accel-ctl reaches a job: by files in the run folder, so that it works from a login node too.
 *
 * control/ is its owner's alone. A request is NAME.ask, holding "VERB [NUMBER]"; the answer is
 * NAME.answer, a JSON object, with "error" if it was refused. Both are put there by renaming. */
#pragma once

#include "config/base/buffer.h"
#include "config/base/fault.h"
#include "config/base/files.h"

#define CONTROL_FOLDER "control"

/* The job's side. A job that `is_new` discards what was meant for an earlier one. */
int mailbox_open(const char *folder, bool is_new, struct fault *fault);
/* Removes one request, if there is any. */
bool mailbox_take(const char *folder, char name[64], struct buffer *request);

/* Either side. Returns -1 with errno set on failure. */
int mailbox_put(const char *folder, const char *name, const char *suffix, const char *text);
struct path mailbox_path(const char *folder, const char *name, const char *suffix);
