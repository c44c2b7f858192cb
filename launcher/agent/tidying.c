#include "launcher/agent/tidying.h"

#include "launcher/agent/links.h"
#include "launcher/agent/reporting.h"
#include "launcher/agent/sampler.h"
#include "launcher/agent/stacks.h"
#include "launcher/agent/visit.h"
#include "launcher/system/gpu/monitor.h"

enum { TICKS_FOR_TIDYING = 2 * TICKS_PER_S };

struct tidying {
    struct errand errand;
    struct visit visit;
    struct path error_folder;
    struct mpi_world mpi_world;
};

/* Most workers of a failed attempt merely did as they were told. */
static bool may_be_summarised(const struct worker *worker) {
    const struct worker_facts *facts = &worker->facts;
    bool left_by_itself = !facts->terminated && !facts->released;
    return worker->stack.size > 0 || facts->error_code || worker->blamed ||
           (left_by_itself && (facts->status != 0 || facts->stage == STAGE_TRAINING));
}

static void tell_swept(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    sampler_finish(agent);
    for (int rank = attempt->first; rank < attempt->end; rank++) {
        const struct worker *worker = attempt_worker(attempt, rank);
        /* What stays within the process costs no traffic. */
        if (attempt->start.place > 0 && !may_be_summarised(worker))
            continue;
        tell_facts(agent, rank);
        tell_last_words(agent, rank);
    }
    attempt->errand = NULL;
    attempt->stage = SWEPT;
    tell_event(agent, (struct event){.kind = EVENT_SWEPT});
}

static void tidy(struct errand *errand) {
    struct tidying *tidying = (struct tidying *)errand;
    if (tidying->error_folder.text[0])
        folder_remove(tidying->error_folder.text);
    mpi_world_close(&tidying->mpi_world);
    monitor_catch_up();
    visit_make(&tidying->visit); /* The summary names the folder of the logs. */
}

static void on_tidied(struct errand *errand) {
    struct agent *agent = errand->owner;
    visit_finish(&((struct tidying *)errand)->visit, agent);
    if (agent)
        tell_swept(agent);
    free(errand);
}

void tidying_begin(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    links_close(attempt);
    for (int i = 0; i < attempt->start.workers; i++)
        for (int which = 0; which < STREAM_COUNT; which++)
            stream_close(&attempt->workers[i].streams[which]);
    mpi_host_end_world(agent->mpi);
    struct tidying *tidying = allocate(1, sizeof *tidying);
    *tidying = (struct tidying){.errand = {.work = tidy, .done = on_tidied, .owner = agent},
                                .error_folder = attempt->error_folder,
                                .mpi_world = attempt->mpi_world};
    visit_prepare(&tidying->visit, agent, false);
    attempt->stage = TIDYING;
    attempt->errand = &tidying->errand;
    attempt->errand_ticks = 0;
    errand_run(agent->setup.services->errands, &tidying->errand);
}

void tidying_tick(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    if (attempt->stage == TIDYING && ++attempt->errand_ticks > TICKS_FOR_TIDYING) {
        errand_abandon(attempt->errand);
        tell_swept(agent);
    }
}

void tidying_forget_attempt(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    for (int i = 0; i < attempt->start.workers; i++) {
        json_decref(attempt->workers[i].recorded_error);
        stream_free(&attempt->workers[i].streams[STREAM_OUT]);
        stream_free(&attempt->workers[i].streams[STREAM_ERR]);
        buffer_free(&attempt->workers[i].stack);
    }
    buffer_free(&attempt->briefing);
    buffer_free(&attempt->absent);
    stacks_cancel(agent);
    watch_close(&attempt->news);
    close_fd(&attempt->keeper.orders_fd);
    board_unmap(attempt->board, attempt->start.workers);
    sampler_close(attempt);
    free(attempt->workers);
    *attempt = (struct attempt){.number = attempt->number};
}
