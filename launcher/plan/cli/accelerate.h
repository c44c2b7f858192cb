/* Accelerate's configuration files, and its flags for FSDP, DeepSpeed and their kin. What they mean
 * changes from release to release, so the user's own Accelerate is asked, in a process of its own.
 */
#pragma once

#include "config/base/files.h"
#include "launcher/plan/cli/flags.h"

/* For a flag that only Accelerate understands. */
int accelerate_take_flag(const struct flag_use *use);
/* For every flag. Keeps those that Accelerate has too, in case it is asked. */
void accelerate_note_flag(const struct flag_use *use);

/* If the request has such a file or flag, adds Accelerate's settings and variables to it. The other
 * sources of settings must have been read. */
int accelerate_resolve(struct request *request, struct fault *fault);

/* Where `accelerate config` writes. */
struct path accelerate_default_file(void);
/* Warns if `accelerate launch` would have read that file for this command. */
void accelerate_mention_default_file(struct request *request);
