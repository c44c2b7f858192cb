#include "launcher/base/disk_sink.h"

#include <inttypes.h>

#include "config/base/clock.h"
#include "launcher/base/support.h"

enum { LOOK_EVERY_MS = 250, LOOKS_TO_STALL = 20, LOOKS_TO_GIVE_UP = 120 };

static bool is_stalled(const struct disk_sink *disk) {
    return disk->idle_looks >= LOOKS_TO_STALL;
}

/* Takes `text` over. */
static void announce(struct disk_sink *disk, char *text) {
    disk->warn(disk->context, text);
    free(text);
    uv_async_send(disk->sink->wake);
}

static struct short_text idle_time(const struct disk_sink *disk) {
    return duration_text((int64_t)(disk->idle_looks * disk->look_every_ms) * NS_PER_MS);
}

static void note_idle(struct disk_sink *disk) {
    disk->idle_looks++;
    if (disk->idle_looks == LOOKS_TO_STALL)
        announce(disk, format_text("the disk with %s has stalled for %s; the job goes on, and what "
                                   "does not fit in %d MiB is dropped until the disk is back",
                                   disk->content, idle_time(disk).text, DROP_AT_BYTES >> 20));
    if (disk->idle_looks == LOOKS_TO_GIVE_UP)
        announce(disk, format_text("the disk with %s has stalled for %s; when the job ends, what "
                                   "is still unwritten will be lost",
                                   disk->content, idle_time(disk).text));
}

static void note_progress(struct disk_sink *disk) {
    bool had_stalled = is_stalled(disk);
    struct short_text time = idle_time(disk);
    uint64_t dropped = disk->dropped_bytes;
    disk->idle_looks = disk->dropped_bytes = 0;
    if (had_stalled)
        announce(disk,
                 format_text("the disk with %s is back after %s; %" PRIu64 " bytes were dropped",
                             disk->content, time.text, dropped));
    else if (dropped > 0)
        announce(disk, format_text("the disk with %s is too slow; %" PRIu64 " bytes were dropped",
                                   disk->content, dropped));
}

static void look(uv_timer_t *timer) {
    struct disk_sink *disk = timer->data;
    size_t backlog = sink_backlog(disk->sink);
    uint64_t before = disk->progress;
    disk->progress = sink_progress(disk->sink);
    if (backlog == 0)
        uv_timer_stop(timer);
    if (backlog > 0 && disk->progress == before)
        note_idle(disk);
    else
        note_progress(disk);
}

static void keep_looking(struct disk_sink *disk) {
    if (!uv_is_active((uv_handle_t *)&disk->timer))
        uv_timer_start(&disk->timer, look, disk->look_every_ms, disk->look_every_ms);
}

void disk_sink_open(struct disk_sink *disk, uv_async_t *wake, const char *content,
                    void (*warn)(void *context, const char *text), void *context) {
    *disk = (struct disk_sink){.sink = allocate(1, sizeof *disk->sink),
                               .content = content,
                               .warn = warn,
                               .context = context,
                               .look_every_ms = LOOK_EVERY_MS};
    sink_init(disk->sink, wake);
    uv_timer_init(wake->loop, &disk->timer);
    disk->timer.data = disk;
}

bool disk_sink_is_settled(struct disk_sink *disk) {
    if (sink_backlog(disk->sink) > 0)
        return disk->idle_looks >= LOOKS_TO_GIVE_UP;
    /* The next look has something to say. */
    return !is_stalled(disk) && disk->dropped_bytes == 0;
}

void disk_sink_close(struct disk_sink *disk) {
    uv_close((uv_handle_t *)&disk->timer, NULL);
    if (sink_backlog(disk->sink) > 0) {
        sink_abandon(disk->sink);
        return;
    }
    sink_free(disk->sink);
    free(disk->sink);
}

void disk_sink_write(struct disk_sink *disk, int fd, const void *data, size_t size) {
    if (sink_backlog(disk->sink) > DROP_AT_BYTES)
        disk->dropped_bytes += size;
    else
        sink_write(disk->sink, fd, data, size);
    keep_looking(disk);
}

bool disk_sink_is_behind(struct disk_sink *disk) {
    return !is_stalled(disk) && sink_backlog(disk->sink) > PAUSE_AT_BYTES;
}

bool disk_sink_admits(struct disk_sink *disk, size_t size) {
    bool admits = !is_stalled(disk) || sink_backlog(disk->sink) <= DROP_AT_BYTES;
    disk->dropped_bytes += admits ? 0 : size;
    return admits;
}

void disk_sink_send(struct disk_sink *disk, struct sink_target *target, const void *data,
                    size_t size) {
    sink_send(disk->sink, target, data, size);
    keep_looking(disk);
}

void disk_sink_close_target(struct disk_sink *disk, struct sink_target *target) {
    sink_close_target(disk->sink, target);
    keep_looking(disk);
}
