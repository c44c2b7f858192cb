#include "launcher/agent/agent.h"

#include <inttypes.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launcher/agent/diagnosis.h"
#include "launcher/agent/error_files.h"
#include "launcher/agent/exits.h"
#include "launcher/agent/hosting.h"
#include "launcher/agent/links.h"
#include "launcher/agent/replacing.h"
#include "launcher/agent/reporting.h"
#include "launcher/agent/sampler.h"
#include "launcher/agent/signalling.h"
#include "launcher/agent/stacks.h"
#include "launcher/agent/starting.h"
#include "launcher/agent/tidying.h"

struct agent *agent_open(struct agent_setup setup, struct fault *fault) {
    struct agent *agent = allocate(1, sizeof *agent);
    agent->setup = setup;
    agent->plan = setup.plan;
    agent->settings = &setup.plan->request->settings;
    agent->lock_fds[0] = agent->lock_fds[1] = -1;
    bool has_temporary_logs = false;
    if (site_open(&agent->site, setup.plan, &has_temporary_logs, fault) < 0 ||
        hosting_open(agent, fault) < 0) {
        agent_close(agent);
        return NULL;
    }
    if (has_temporary_logs)
        console_say(setup.services->console, "logs are in %s", agent->site.log_root.text);
    sampler_watch_cards(agent);
    agent->shares_terminal = tcgetpgrp(STDIN_FILENO) >= 0;
    children_list(&agent->strangers);
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    return agent;
}

void agent_conclude(struct agent *agent, int status) {
    if (status != 0)
        error_files_conclude(agent);
}

void agent_close(struct agent *agent) {
    if (!agent)
        return;
    mpi_host_close(agent->mpi);
    starting_discard_plan(agent->resized);
    run_folder_close(&agent->site.folder);
    json_decref(agent->recorded_error);
    buffer_free(&agent->network_choice);
    free(agent->network);
    free(agent);
}

void agent_lend_locks(struct agent *agent, const int fds[2]) {
    agent->lock_fds[0] = fds[0];
    agent->lock_fds[1] = fds[1];
}

void agent_on_drained(struct agent *agent) {
    for (int i = 0; i < agent->attempt.start.workers; i++)
        for (int which = 0; which < STREAM_COUNT; which++)
            stream_resume(&agent->attempt.workers[i].streams[which]);
}

static void let_workers_write(struct agent *agent) {
    agent->setup.services->console->may_drop = true;
    agent_on_drained(agent);
}

static void ask_to_stop(struct agent *agent, int signal) {
    struct attempt *attempt = &agent->attempt;
    /* The workers have no terminal or reader to lose; for them these are plain stops. */
    int passed = signal == SIGINT ? SIGINT : SIGTERM;
    agent->is_stopping = true;
    let_workers_write(agent);
    if (attempt->board)
        atomic_store(&attempt->board->stop_signal, passed);
    for (int rank = attempt->first; rank < attempt->end; rank++) {
        if (rank == 0 && agent->shares_terminal &&
            agent->terminal_interrupt) /* It has it already. */
            worker_wake(attempt, rank);
        else
            worker_signal(attempt, rank, passed);
    }
}

static void abort_waits(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    bool first_time = !attempt->aborted;
    attempt->aborted = true;
    let_workers_write(agent);
    if (!attempt->board || !first_time)
        return;
    for (int rank = attempt->first; rank < attempt->end; rank++)
        if (attempt_worker(attempt, rank)->link)
            attempt_worker(attempt, rank)->facts.phase =
                page_get(attempt_page(attempt, rank)->phase);
    atomic_store(&attempt->board->aborted, 1);
    board_ring(attempt->board);
}

static void dismiss(struct attempt *attempt, int rank) {
    const struct status_page *page =
        attempt_worker(attempt, rank)->link ? attempt_page(attempt, rank) : NULL;
    if (page && page_get(page->stage) == STAGE_TRAINING && page_get(page->service) == SERVICE_FULL)
        worker_wake(attempt, rank);
    else
        worker_signal(attempt, rank, SIGTERM);
}

static void sweep(struct agent *agent, bool by_force) {
    agent->attempt.sweeping = true;
    keeper_order(&agent->attempt.keeper, by_force ? ORDER_KILL : ORDER_SWEEP, 0, 0);
    if (agent->attempt.stage == SWEPT)
        tell_event(agent, (struct event){.kind = EVENT_SWEPT});
}

static void forget_attempt(struct agent *agent, int culprit) {
    struct console *console = agent->setup.services->console;
    if (console->dropped_bytes > 0)
        console_say(console, "%" PRIu64 " bytes of output were dropped, since nobody read them",
                    console->dropped_bytes);
    console->dropped_bytes = 0;
    error_files_end_attempt(agent, culprit);
    tidying_forget_attempt(agent);
}

static bool ends_workers(enum action_kind kind) {
    return kind == ACTION_SIGNAL || kind == ACTION_DISMISS || kind == ACTION_ASK_STOP ||
           kind == ACTION_ABORT || kind == ACTION_SWEEP;
}

static void carry_out(struct agent *agent, const struct message *command) {
    struct attempt *attempt = &agent->attempt;
    struct action action = command->body.action;
    bool names_rank = action.kind == ACTION_SIGNAL || action.kind == ACTION_DISMISS ||
                      action.kind == ACTION_RESCUE || action.kind == ACTION_REPLACE;
    if (names_rank && !attempt_has(attempt, action.rank))
        return;
    if (attempt->stage == PREPARING && ends_workers(action.kind))
        exits_without_keeper(agent, SIGTERM);
    switch (action.kind) {
    case ACTION_SIGNAL:
        worker_signal(attempt, action.rank, action.code);
        break;
    case ACTION_DISMISS:
        dismiss(attempt, action.rank);
        break;
    case ACTION_ASK_STOP:
        ask_to_stop(agent, action.code);
        break;
    case ACTION_PAUSE:
    case ACTION_HURRY:
        if (attempt->board)
            atomic_store(
                action.kind == ACTION_PAUSE ? &attempt->board->pause : &attempt->board->hurry, 1);
        break;
    case ACTION_ABORT:
        abort_waits(agent);
        break;
    case ACTION_RESCUE:
        attempt_worker(attempt, action.rank)->rescuing = true;
        links_send(attempt, action.rank, (struct link_header){.kind = LINK_RESCUE}, NULL, 0);
        break;
    case ACTION_RELEASE:
        for (int rank = attempt->first; rank < attempt->end; rank++)
            links_send(attempt, rank, (struct link_header){.kind = LINK_RELEASE}, NULL, 0);
        break;
    case ACTION_DIAGNOSE:
        diagnosis_begin(agent, command->data, command->size);
        break;
    case ACTION_SWEEP:
        sweep(agent, action.code);
        break;
    case ACTION_REPORT:
        if (attempt->stage == SWEPT) /* Otherwise the next start is refused. */
            forget_attempt(agent, action.code);
        break;
    case ACTION_GROUP:
        replacing_take_group(agent, command->data, command->size);
        break;
    case ACTION_REPLACE:
        replacing_start(agent, action.rank);
        break;
    case ACTION_CARRY_ON:
        diagnosis_end(attempt);
        break;
    case ACTION_REPORT_LOSS:
    case ACTION_REPORT_RETURN:
    case ACTION_REPORT_DISSENT:
    case ACTION_START:
    case ACTION_GATHER:
    case ACTION_GRACE_EXTENDED:
    case ACTION_GRACE_RAN_OUT:
    case ACTION_VERDICT:
        break;
    }
}

static void ask_to_save(struct attempt *attempt) {
    if (attempt->board)
        atomic_fetch_add(&attempt->board->save_requests, 1);
}

static void answer_bootstrap(const struct attempt *attempt, const struct message *command) {
    struct link_header header = {.kind = LINK_BOOTSTRAP,
                                 .code = (int32_t)command->body.bootstrap.able,
                                 .number = attempt->group.number};
    for (int rank = attempt->first; rank < attempt->end; rank++)
        if (!attempt_worker(attempt, rank)->is_absent)
            links_send(attempt, rank, header, command->data, command->size);
}

static void command_attempt(struct agent *agent, const struct message *command) {
    struct attempt *attempt = &agent->attempt;
    if (command->kind == COMMAND_ACTION)
        carry_out(agent, command);
    if (command->kind == COMMAND_STACKS)
        diagnosis_show_stacks(agent);
    if (command->kind == COMMAND_SAVE)
        ask_to_save(attempt);
    if (command->kind == MESSAGE_FENCE)
        mpi_host_finish_fence(agent->mpi, command->data, command->size);
    if (command->kind == MESSAGE_BOOTSTRAP &&
        command->body.bootstrap.group == attempt->group.number)
        answer_bootstrap(attempt, command);
}

bool agent_command(struct agent *agent, const struct message *command) {
    switch (command->kind) {
    case COMMAND_ACCEPTED:
        agent->term = command->body.office.term;
        agent->instance = command->body.office.instance;
        return true;
    case COMMAND_FOLDER:
        if (command->body.able)
            snprintf(agent->folder_name.text, sizeof agent->folder_name.text, "%s", command->data);
        links_take_folder(agent, command->body.able ? NULL : command->data);
        return true;
    case COMMAND_START:
        return starting_begin(agent, command);
    case COMMAND_SAMPLE:
        sampler_answer(agent);
        return true;
    default: /* What belongs to an earlier attempt is not heard. */
        if (agent->attempt.stage != NO_ATTEMPT && command->attempt == agent->attempt.number)
            command_attempt(agent, command);
        return true;
    }
}

void agent_tick(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    for (int rank = attempt->first; rank < attempt->end; rank++)
        for (int which = 0; which < STREAM_COUNT; which++)
            stream_tick(&attempt_worker(attempt, rank)->streams[which], rank == 0);
    starting_tick(agent);
    exits_tick(agent);
    tidying_tick(agent);
    stacks_tick(agent);
    hosting_tick(agent);
    diagnosis_tick(agent);
    if (attempt->board && !attempt->aborted && !attempt->diagnosing && !attempt->sweeping)
        hosting_check_start(agent, sampler_tick(agent));
    sampler_look_at_disk(agent);
}

void agent_on_child(struct agent *agent, pid_t pid, int status) {
    if (agent->attempt.stage == RUNNING && pid == agent->attempt.keeper.pid)
        exits_on_keeper(agent, status);
    else if (WIFEXITED(status) || WIFSIGNALED(status))
        stacks_on_exit(agent, pid);
}

void agent_on_stop(struct agent *agent, bool from_terminal) {
    agent->is_stopping = true;
    agent->terminal_interrupt = from_terminal;
}

/* To the program alone: by default these two would kill its wrapper and its data loaders. */
void agent_pass_on(struct agent *agent, int signal) {
    struct attempt *attempt = &agent->attempt;
    /* Or the workers would take the warning for a request to save, before the command has come. */
    if (signal == plan_warning_signal(agent->plan) && attempt->board && attempt->start.place == 0)
        atomic_store(&attempt->board->pause, 1);
    if (signal == SIGUSR1)
        ask_to_save(attempt);
    for (int rank = attempt->first; rank < attempt->end; rank++) {
        /* A restarted trainer that has yet to open its run would die of it. The board tells it. */
        bool too_early = agent->uses_runtime && !attempt_worker(attempt, rank)->facts.runtime_pid;
        pid_t pid = too_early ? 0 : worker_process(attempt, rank, signal);
        if (pid > 0)
            kill(pid, signal);
    }
}

void agent_signal_all(struct agent *agent, int signal) {
    for (int rank = agent->attempt.first; rank < agent->attempt.end; rank++)
        worker_signal(&agent->attempt, rank, signal);
}
