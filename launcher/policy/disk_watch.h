/* One machine's saves and loads, as a pure function of looks at its workers: whether a save is
 * moving, and when to tell the user how far the work has come. */
#pragma once

#include "runtime/protocol/board.h"

struct disk_look {
    bool saving; /* which includes the parts of a save that count no bytes */
    enum disk_work work;
    uint64_t progress, done, total;
};

struct disk_watch {
    int workers;
    int64_t patience_ns; /* for a save that stands still */
    struct disk_worker *each;
    enum disk_work work;
    int64_t next_line_ns;
};

struct disk_finding {
    int saver;           /* a worker that is saving, and one that moves if any does; or -1 */
    bool moving;         /* that worker has made progress within the patience */
    enum disk_work line; /* DISK_IDLE unless a line of progress is due */
    uint64_t done, total;
};

void disk_watch_init(struct disk_watch *watch, int workers, int64_t patience_ns);
void disk_watch_free(struct disk_watch *watch);
/* `looks` has an entry for each worker. */
struct disk_finding disk_watch_observe(struct disk_watch *watch, const struct disk_look *looks,
                                       int64_t now);
