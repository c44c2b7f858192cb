#include "launcher/policy/disk_watch.h"

#include "config/base/clock.h"
#include "launcher/base/support.h"

#define FIRST_LINE_NS (5 * NS_PER_S)
#define LINE_GAP_NS (10 * NS_PER_S)

struct disk_worker {
    struct disk_look last;
    int64_t moved_at_ns;
    uint64_t total; /* its part of the work in hand, which still counts once it has finished */
};

void disk_watch_init(struct disk_watch *watch, int workers, int64_t patience_ns) {
    *watch = (struct disk_watch){.workers = workers,
                                 .patience_ns = patience_ns,
                                 .each = allocate((size_t)workers, sizeof *watch->each)};
}

void disk_watch_free(struct disk_watch *watch) {
    free(watch->each);
    *watch = (struct disk_watch){0};
}

/* Short saves may follow each other so closely that no look falls between them. A count that has
 * gone down tells them from one long save. */
static void notice_new_work(struct disk_watch *watch, const struct disk_look *looks, int64_t now) {
    enum disk_work work = DISK_IDLE;
    bool began_again = false;
    for (int i = 0; i < watch->workers; i++) {
        if (looks[i].work == DISK_IDLE)
            continue;
        work = looks[i].work;
        began_again |= watch->each[i].last.work == work && looks[i].done < watch->each[i].last.done;
    }
    if (work == watch->work && !began_again)
        return;
    watch->work = work;
    watch->next_line_ns = now + FIRST_LINE_NS;
    for (int i = 0; i < watch->workers; i++)
        watch->each[i].total = 0;
}

struct disk_finding disk_watch_observe(struct disk_watch *watch, const struct disk_look *looks,
                                       int64_t now) {
    struct disk_finding finding = {.saver = -1};
    notice_new_work(watch, looks, now);
    for (int i = 0; i < watch->workers; i++) {
        const struct disk_look *look = &looks[i];
        struct disk_worker *worker = &watch->each[i];
        if (look->progress != worker->last.progress || !worker->last.saving)
            worker->moved_at_ns = now;
        worker->last = *look;
        bool moving = now - worker->moved_at_ns < watch->patience_ns;
        if (look->saving && (finding.saver < 0 || (moving && !finding.moving))) {
            finding.saver = i;
            finding.moving = moving;
        }
        if (look->work != DISK_IDLE)
            worker->total = max_u64(look->total, look->done);
        finding.total += worker->total;
        finding.done += look->work == DISK_IDLE ? worker->total : look->done;
    }
    if (now >= watch->next_line_ns) {
        finding.line = watch->work;
        watch->next_line_ns = now + LINE_GAP_NS;
    }
    return finding;
}
