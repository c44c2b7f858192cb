#include "launcher/agent/replacing.h"

#include <string.h>

#include "config/base/memory.h"
#include "launcher/agent/links.h"
#include "launcher/agent/reporting.h"

static void mark_absent(struct attempt *attempt, const char *ranks, size_t size) {
    buffer_truncate(&attempt->absent, 0);
    buffer_append(&attempt->absent, ranks, size);
    for (int i = 0; i < attempt->start.workers; i++)
        attempt->workers[i].is_absent = false;
    for (size_t at = 0; at + sizeof(int32_t) <= size; at += sizeof(int32_t)) {
        int32_t rank = 0;
        memcpy(&rank, ranks + at, sizeof rank);
        if (attempt_has(attempt, rank))
            attempt_worker(attempt, rank)->is_absent = true;
    }
}

void replacing_take_group(struct agent *agent, const char *data, size_t size) {
    struct attempt *attempt = &agent->attempt;
    struct group_news news;
    if (attempt->stage != RUNNING || size < sizeof news)
        return;
    memcpy(&news, data, sizeof news);
    bool is_new = news.number != attempt->group.number;
    attempt->group = news;
    mark_absent(attempt, data + sizeof news, size - sizeof news);
    /* In this order, so that a worker that sees the new group never sees an older group's `ready`.
     */
    atomic_store(&attempt->board->ready, news.has_ready_rank ? news.number + 1 : 0);
    atomic_store(&attempt->board->group, news.number);
    board_ring(attempt->board);
    if (is_new)
        links_begin_group(agent);
}

/* The counts and times stay, and the replacement adds to them. */
static void reset_page(struct status_page *page) {
    page_set(page->stage, STAGE_OPENED);
    page_set(page->phase, PHASE_STARTUP);
    page_set(page->open_batch, 0);
    page_set(page->long_work_until_ns, 0);
    page_begin_disk_work(page, DISK_IDLE, 0);
    page_set(page->calls, 0);
    page_set(page->collectives, 0);
    page_set(page->buckets_offered, 0);
    page_set(page->starting_mpi, 0);
}

static void forget_process(struct worker *worker) {
    for (int which = 0; which < STREAM_COUNT; which++) {
        stream_catch_up(&worker->streams[which]);
        stream_finish_line(&worker->streams[which]);
        buffer_truncate(&worker->streams[which].tail, 0);
    }
    buffer_free(&worker->stack);
    json_decref(worker->recorded_error);
    worker->recorded_error = NULL;
    worker->facts = (struct worker_facts){0};
    worker->killed = worker->rescuing = worker->blamed = worker->dumping = false;
    worker->wants_group = false;
}

void replacing_start(struct agent *agent, int rank) {
    struct attempt *attempt = &agent->attempt;
    struct worker *worker = attempt_worker(attempt, rank);
    /* Its only worker may have died before the keeper had read the order to stay. */
    if (attempt->stage != RUNNING) {
        tell_of_rank(agent, EVENT_KEEPER_LOST, rank, 0, 0);
        tell_of_rank(agent, EVENT_EXITED, rank, EXIT_FAILURE, 0);
        return;
    }
    forget_process(worker);
    worker->is_replacement = true;
    reset_page(attempt_page(attempt, rank));
    attempt->crashes_read = 0;
    /* The kill that the lost worker has accounted for is no evidence about the next. */
    attempt->memory_kills = memory_kills();
    tell_facts(agent, rank);
    keeper_order(&attempt->keeper, ORDER_REPLACE, rank - attempt->first, 0);
}
