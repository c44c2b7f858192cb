/* A sink for files, whose disk may stall. A disk has stalled when it has taken nothing for five
 * seconds. That is said, and until it is back nobody waits for it: up to 8 MiB are queued, and the
 * rest is dropped and counted. After 30 seconds even the launcher's exit does not wait. */
#pragma once

#include "launcher/base/sink.h"

struct disk_sink {
    struct sink *sink; /* apart, since a thread that is stuck must be left with it */
    const char *content;
    void (*warn)(void *context, const char *text);
    void *context;
    uv_timer_t timer; /* runs only while something is queued */
    uint64_t look_every_ms;
    uint64_t progress, dropped_bytes;
    uint64_t idle_looks; /* in a row; unlike a clock, these stand still while we are suspended */
};

/* `content` is for the warnings: "the logs". `wake` is also sent when the disk's state changes. */
void disk_sink_open(struct disk_sink *disk, uv_async_t *wake, const char *content,
                    void (*warn)(void *context, const char *text), void *context);
/* Whether all is written, or is no longer worth waiting for. */
bool disk_sink_is_settled(struct disk_sink *disk);
/* Only once it is settled. */
void disk_sink_close(struct disk_sink *disk);

/* For writers that cannot wait. `data` is written or dropped as a whole. */
void disk_sink_write(struct disk_sink *disk, int fd, const void *data, size_t size);

/* For writers that wait while this is true. They lose nothing unless the disk stalls. */
bool disk_sink_is_behind(struct disk_sink *disk);
/* Returns false, and counts the bytes as dropped, if there is no room for that many. */
bool disk_sink_admits(struct disk_sink *disk, size_t size);
/* As sink_send and sink_close_target. */
void disk_sink_send(struct disk_sink *disk, struct sink_target *target, const void *data,
                    size_t size);
void disk_sink_close_target(struct disk_sink *disk, struct sink_target *target);
