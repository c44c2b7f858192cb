/* One rank's logs for one attempt, ROOT/attempt-K/rank-R.out and .err, and the limit on what is
 * kept of that rank over all attempts.
 *
 * Under a limit, a log that has reached an eighth of it is renamed to a part, rank-R.000001.out,
 * and a new one is begun. Before each write, the rank's oldest files are removed until the new
 * bytes fit, and rank-R.dropped in their attempt's folder counts what has gone. No file of another
 * rank is touched, so machines may share ROOT. ROOT is held open, so it may be moved. */
#pragma once

#include "launcher/base/sink.h"

struct logs;

/* Makes the folders that are missing. It waits for the disk, and may be called on any thread.
 * `limit_bytes` is 0 for no limit; a limit takes a third descriptor. Returns NULL with errno set on
 * failure. */
struct logs *logs_open(const char *root, int attempt, int rank, uint64_t limit_bytes);
/* For logs that no stream has been given. It writes nothing, and accepts NULL. */
void logs_discard(struct logs *logs);

/* Where a sink is to put that stream. The logs are freed once both targets have been closed. */
struct sink_target *logs_target(struct logs *logs, int which);
