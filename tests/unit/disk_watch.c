/* Which saves count as moving, and when a line of progress is due. */
#include <criterion/criterion.h>

#include "config/base/clock.h"
#include "launcher/policy/disk_watch.h"

static struct disk_watch watch;
static struct disk_look looks[2];

static void begin(void) {
    disk_watch_init(&watch, 2, 60 * NS_PER_S);
}

static void end(void) {
    disk_watch_free(&watch);
}

static struct disk_finding at(int second) {
    return disk_watch_observe(&watch, looks, second * NS_PER_S);
}

TestSuite(disk_watch, .init = begin, .fini = end);

Test(disk_watch, a_save_moves_from_its_start_until_it_has_stood_still_for_the_patience) {
    cr_assert_eq(at(0).saver, -1);
    looks[1].saving = true;
    cr_assert(at(1000).moving);
    cr_assert(at(1059).moving);
    struct disk_finding stalled = at(1060);
    cr_assert(stalled.saver == 1 && !stalled.moving);
    looks[1].progress++;
    cr_assert(at(1061).moving);
}

Test(disk_watch, one_worker_that_moves_is_enough_but_it_must_be_saving) {
    looks[0].saving = true;
    at(0);
    looks[1].progress++;
    cr_assert_not(at(60).moving);
    looks[1].saving = true;
    struct disk_finding finding = at(61);
    cr_assert(finding.saver == 1 && finding.moving);
}

Test(disk_watch, lines_come_after_5_s_and_then_every_10_s) {
    looks[0] = (struct disk_look){.work = DISK_LOADING, .total = 100};
    for (int second = 0; second < 30; second++)
        cr_assert_eq(at(100 + second).line, second % 10 == 5 ? DISK_LOADING : DISK_IDLE);
}

Test(disk_watch, a_worker_that_has_finished_still_counts_but_not_in_the_next_save) {
    looks[0] = (struct disk_look){.work = DISK_SAVING, .done = 10, .total = 100};
    looks[1] = (struct disk_look){.work = DISK_SAVING, .done = 20, .total = 50};
    at(0);
    looks[1].work = DISK_IDLE;
    struct disk_finding finding = at(5);
    cr_assert(finding.line == DISK_SAVING && finding.done == 60 && finding.total == 150);
    looks[0].done = 3;
    cr_assert_eq(at(15).line, DISK_IDLE, "this is another save, which has only just begun");
    finding = at(20);
    cr_assert(finding.line == DISK_SAVING && finding.done == 3 && finding.total == 100);
}
