/* TORCHELASTIC_ERROR_FILE, into which PyTorch's @record writes a worker's exception as JSON.
 *
 * Each worker is given a name in a temporary folder of the attempt's. What a failed worker wrote
 * goes to the summary and the logs. If the launcher was given the variable too, as by TorchX, a job
 * that fails leaves its last attempt's error there. */
#pragma once

#include "launcher/agent/attempt.h"

/* These two wait for the disk. The folder is empty if it cannot be made. */
struct path error_files_make_folder(void);
/* What the rank, which failed with `code`, has recorded; or NULL. A copy goes among the logs. */
json_t *error_files_read(const struct path *folder, const struct path *logs, int rank, int code);

void error_files_add_rank(const struct agent *agent, int rank, struct environment *own);
/* Notes what error_files_read has found, which may be NULL. */
void error_files_keep(struct agent *agent, int rank, json_t *error);
/* `culprit` is the rank whose exit has caused the attempt's failure, or -1. */
void error_files_end_attempt(struct agent *agent, int culprit);
/* For a job that has failed. */
void error_files_conclude(struct agent *agent);
