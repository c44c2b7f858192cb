#include "launcher/agent/starting.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/memory.h"
#include "launcher/agent/error_files.h"
#include "launcher/agent/exits.h"
#include "launcher/agent/hosting.h"
#include "launcher/agent/links.h"
#include "launcher/agent/reporting.h"
#include "launcher/agent/sampler.h"
#include "launcher/agent/visit.h"
#include "runtime/store/fence.h"

enum { TICKS_BEFORE_WARNING = 5 * TICKS_PER_S };

struct preparation {
    struct errand errand;
    struct errands *errands;
    struct visit visit;
    const struct plan *original; /* NULL unless the number of workers changes */
    struct plan *resized;
    struct path error_folder;
    struct pmix_world description;
    struct mpi_world mpi_world;
    struct environment *own; /* per local rank */
    int result;
    struct fault fault;
};

void starting_discard_plan(struct plan *plan) {
    if (plan)
        plan_free(plan);
    free(plan);
}

static int make_world(struct preparation *preparation) {
    const struct visit *visit = &preparation->visit;
    struct mpi_world *world = &preparation->mpi_world;
    int result = mpi_world_open(world, preparation->description, &preparation->fault);
    for (int i = 0; result == 0 && i < visit->count; i++)
        result =
            mpi_world_add_rank(world, visit->first + i, &preparation->own[i], &preparation->fault);
    return result;
}

static void prepare(struct errand *errand) {
    struct preparation *preparation = (struct preparation *)errand;
    struct visit *visit = &preparation->visit;
    visit_make(visit);
    preparation->result = visit->result;
    preparation->fault = visit->fault;
    preparation->error_folder = error_files_make_folder();
    if (preparation->result == 0 && preparation->original) {
        preparation->resized = allocate(1, sizeof *preparation->resized);
        preparation->result = plan_resize(preparation->resized, preparation->original, visit->count,
                                          &preparation->fault);
    }
    if (preparation->result == 0 && preparation->mpi_world.plugin)
        preparation->result = make_world(preparation);
}

static int cannot_start(struct fault *fault) {
    return fail(fault, "cannot start the workers: %s", strerror(errno));
}

/* Real pipes, since `echo >/dev/stderr` fails on the sockets that libuv would make. */
static int open_output(struct agent *agent, int rank, struct keeper_worker *worker) {
    struct attempt *attempt = &agent->attempt;
    for (int which = 0; which < STREAM_COUNT; which++) {
        int ends[2];
        if (pipe2(ends, O_CLOEXEC) < 0)
            return -1;
        stream_open(&attempt_worker(attempt, rank)->streams[which], agent->setup.services->console,
                    which, agent->plan->hidden[rank - attempt->first] >> which & 1,
                    attempt->start.world > 1 ? rank : -1, ends[0]);
        worker->output_fds[which] = ends[1];
    }
    return 0;
}

static int prepare_worker(struct agent *agent, int rank, struct keeper_worker *worker,
                          struct environment *own, struct fault *fault) {
    const struct start *start = &agent->attempt.start;
    struct stat pipe;
    if (open_output(agent, rank, worker) < 0 || fstat(worker->output_fds[STREAM_OUT], &pipe) < 0)
        return cannot_start(fault);
    struct attempt_facts facts = {.number = agent->attempt.number,
                                  .port = start->port,
                                  .link_name = links_name(&agent->attempt),
                                  .master = start->master,
                                  .master_has_moved = start->is_successor,
                                  .world = start->world,
                                  .first = start->first_rank,
                                  .machine = start->machine,
                                  .machines = start->machines};
    plan_rank_environment(agent->plan, rank - start->first_rank, &facts, own);
    error_files_add_rank(agent, rank, own);
    environment_set_number(own, OUTPUT_VARIABLE, (int64_t)pipe.st_ino);
    /* A launcher that a worker of another job has started must not pass that job's term on. */
    environment_set(own, TERM_VARIABLE, NULL, "the plan");
    if (agent->term > 0)
        environment_set_number(own, TERM_VARIABLE, (int64_t)agent->term);
    if (hosting_add_rank(agent, rank, own, &worker->inherited_fd, fault) < 0)
        return -1;
    environment_set(own, REPLACEMENT_VARIABLE, NULL, "the plan");
    worker->environment = environment_compose(&agent->plan->shared, own);
    if (agent->attempt.may_replace) {
        environment_set(own, REPLACEMENT_VARIABLE, "1", "the plan");
        worker->replacement_environment = environment_compose(&agent->plan->shared, own);
    }
    return 0;
}

static int start_keeper(struct agent *agent, struct environment *own, struct fault *fault) {
    const struct plan *plan = agent->plan;
    struct attempt *attempt = &agent->attempt;
    struct keeper_task task = {
        .path = plan->program->path.text,
        .argv = plan->program->argv,
        .workers = allocate((size_t)plan->workers, sizeof *task.workers),
        .count = plan->workers,
        .inheritance = &agent->setup.inheritance,
        .may_replace = attempt->may_replace,
        .has_input = attempt->first == 0,
        .terminal_group = agent->shares_terminal && attempt->first == 0 ? getpgrp() : 0,
        .lock_fds = {agent->lock_fds[0], agent->lock_fds[1]},
        .scratch = {attempt->mpi_world.folder.text, attempt->error_folder.text}};
    int result = 0;
    for (int i = 0; i < plan->workers; i++) {
        task.workers[i] =
            (struct keeper_worker){.processors = plan->processors ? &plan->processors[i] : NULL,
                                   .output_fds = {-1, -1},
                                   .inherited_fd = -1};
        if (result == 0)
            result = prepare_worker(agent, attempt->first + i, &task.workers[i], &own[i], fault);
    }
    if (result == 0 && keeper_start(&attempt->keeper, &task) < 0)
        result = cannot_start(fault);
    for (int i = 0; i < plan->workers; i++) {
        close_fd(&task.workers[i].output_fds[STREAM_OUT]);
        close_fd(&task.workers[i].output_fds[STREAM_ERR]);
        close_fd(&task.workers[i].inherited_fd);
        free((void *)task.workers[i].environment);
        free((void *)task.workers[i].replacement_environment);
    }
    free(task.workers);
    return result;
}

static void give_up(struct agent *agent, const struct fault *fault) {
    tell_text(agent, TEXT_START_FAULT, agent->attempt.first, fault->text, strlen(fault->text));
    exits_without_keeper(agent, 0);
}

static void launch(struct agent *agent, struct preparation *preparation) {
    struct attempt *attempt = &agent->attempt;
    attempt->errand = NULL;
    attempt->error_folder = preparation->error_folder;
    attempt->mpi_world = preparation->mpi_world;
    if (preparation->result == 0 && preparation->resized) {
        starting_discard_plan(agent->resized);
        agent->plan = agent->resized = preparation->resized;
        preparation->resized = NULL;
    }
    if (preparation->result < 0 || start_keeper(agent, preparation->own, &preparation->fault) < 0) {
        visit_finish(&preparation->visit, NULL);
        give_up(agent, &preparation->fault);
        return;
    }
    visit_finish(&preparation->visit, agent);
    attempt->stage = RUNNING;
    attempt->news =
        watch_start(agent->setup.services->loop, attempt->keeper.news_fd, exits_on_news, agent);
    keeper_order(&attempt->keeper, ORDER_START, 0, 0);
    links_take_folder(agent, NULL); /* Its name may have come meanwhile. */
}

static void free_preparation(struct errand *errand) {
    struct preparation *preparation = (struct preparation *)errand;
    for (int i = 0; i < preparation->visit.count; i++)
        environment_free(&preparation->own[i]);
    free(preparation->own);
    free((void *)preparation->description.counts);
    starting_discard_plan(preparation->resized);
    free(preparation);
}

static void undo(struct errand *errand) {
    struct preparation *preparation = (struct preparation *)errand;
    if (preparation->error_folder.text[0])
        folder_remove(preparation->error_folder.text);
    mpi_world_close(&preparation->mpi_world);
}

static void on_prepared(struct errand *errand) {
    struct preparation *preparation = (struct preparation *)errand;
    if (errand->owner) {
        launch(errand->owner, preparation);
        free_preparation(errand);
        return;
    }
    visit_finish(&preparation->visit, NULL);
    *errand = (struct errand){.work = undo, .done = free_preparation};
    errand_run(preparation->errands, errand);
}

/* Returns the workers of each place, or NULL if the spans do not fit the start. */
static int *read_spans(const struct message *command) {
    const struct start *start = &command->body.start;
    int *counts = allocate((size_t)start->places, sizeof *counts), place = 0;
    for (size_t at = 0; at + sizeof(struct span) <= command->size; at += sizeof(struct span)) {
        struct span span;
        memcpy(&span, command->data + at, sizeof span);
        while (span.places-- > 0 && place < start->places)
            counts[place++] = span.workers;
    }
    if (place == start->places)
        return counts;
    free(counts);
    return NULL;
}

static bool makes_sense(const struct agent *agent, const struct start *start) {
    return agent->attempt.stage == NO_ATTEMPT && start->place >= 0 &&
           start->place < start->places && start->places <= agent->plan->placement.most_nodes &&
           start->workers >= 1 && start->workers <= MOST_WORKERS && start->first_rank >= 0 &&
           start->first_rank <= start->world - start->workers;
}

bool starting_begin(struct agent *agent, const struct message *command) {
    const struct start *start = &command->body.start;
    struct attempt *attempt = &agent->attempt;
    int *counts = makes_sense(agent, start) ? read_spans(command) : NULL;
    if (!counts)
        return false;
    *attempt =
        (struct attempt){.stage = PREPARING,
                         .number = command->attempt,
                         .start = *start,
                         .first = start->first_rank,
                         .end = start->first_rank + start->workers,
                         .workers = allocate((size_t)start->workers, sizeof *attempt->workers),
                         .started_ns = clock_now_ns(),
                         .may_replace = start->world > 1 &&
                                        settings_is(agent->settings, SUPERVISOR_RECOVERY, "auto"),
                         .keeper.orders_fd = -1,
                         .memory_kills = memory_kills()};
    agent->site.log_number = -1;
    json_decref(agent->recorded_error);
    agent->recorded_error = NULL;
    agent->setup.services->console->may_drop = false;
    sampler_open(agent);

    struct preparation *preparation = allocate(1, sizeof *preparation);
    *preparation = (struct preparation){
        .errand = {.work = prepare, .done = on_prepared, .owner = agent},
        .errands = agent->setup.services->errands,
        .original = start->workers != agent->plan->workers ? agent->setup.plan : NULL,
        .description = {.counts = counts, .nodes = start->places, .node = start->place},
        .own = allocate((size_t)start->workers, sizeof *preparation->own)};
    visit_prepare(&preparation->visit, agent, true);
    if (links_open(agent) < 0 || start->port_error) {
        if (start->port_error)
            fault_set(&preparation->fault, "cannot get a port for %s: %s",
                      settings_cite(agent->settings, LAUNCH_MASTER_PORT).text,
                      strerror(start->port_error));
        else
            cannot_start(&preparation->fault);
        give_up(agent, &preparation->fault);
        visit_finish(&preparation->visit, NULL);
        free_preparation(&preparation->errand);
        return true;
    }
    hosting_begin_attempt(agent, &preparation->description, &preparation->mpi_world);
    attempt->errand = &preparation->errand;
    errand_run(preparation->errands, &preparation->errand);
    return true;
}

void starting_tick(struct agent *agent) {
    if (agent->attempt.stage == PREPARING && ++agent->attempt.errand_ticks == TICKS_BEFORE_WARNING)
        tell_user(agent, "warning",
                  "the workers have yet to be started, since the run folder, the logs' folder, "
                  "TMPDIR or PMIx does not answer");
}
