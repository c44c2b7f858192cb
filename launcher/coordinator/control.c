#include "launcher/coordinator/control.h"

#include <signal.h>
#include <string.h>

#include "config/base/number.h"
#include "launcher/coordinator/effects.h"
#include "launcher/coordinator/speech.h"
#include "launcher/coordinator/status.h"
#include "launcher/system/mailbox.h"

#define STACKS_NS (12 * NS_PER_S)
/* A request from this machine is noticed at once. One from another has to be looked for. */
#define POLL_NS (2 * NS_PER_S)

/* Puts an answer into the mailbox, or else looks for a request. */
struct trip {
    struct errand errand;
    struct office *office;
    struct console *console;
    char name[64];
    char *answer;
    bool has_request;
    struct buffer request;
};

struct control {
    uv_fs_event_t watch;
    int64_t next_look_ns;
    struct trip *trip;    /* that is under way */
    struct trip *serving; /* whose request has yet to be answered */
    struct buffer stacks;
    int stacks_due; /* machines */
    int64_t stacks_deadline_ns;
    bool owes_save;
    uint64_t step_to_save; /* or a later one */
    int asked_attempt;
};

/* By way of the run folder's descriptor, so that it follows a move. */
static struct short_text mailbox_of(const struct office *office) {
    struct short_text folder;
    snprintf(folder.text, sizeof folder.text, "/proc/self/fd/%d/" CONTROL_FOLDER,
             office->folder.fd & 0xfffff);
    return folder;
}

static void make_trip(struct errand *errand) {
    struct trip *trip = (struct trip *)errand;
    struct short_text folder = mailbox_of(trip->office);
    if (trip->answer)
        mailbox_put(folder.text, trip->name, ".answer", trip->answer);
    else
        trip->has_request = mailbox_take(folder.text, trip->name, &trip->request);
    errand->can_wait = !trip->answer && !trip->has_request;
}

static void free_trip(struct trip *trip) {
    if (!trip)
        return;
    office_release(trip->office, trip->console);
    buffer_free(&trip->request);
    free(trip->answer);
    free(trip);
}

static void on_trip_made(struct errand *errand) {
    struct trip *trip = (struct trip *)errand;
    struct coordinator *coordinator = errand->owner;
    if (coordinator)
        coordinator->control->trip = NULL;
    if (coordinator && trip->has_request && !trip->answer) {
        coordinator->control->serving = trip;
        command(coordinator, 0, (struct message){.kind = COMMAND_SAMPLE});
    } else {
        free_trip(trip);
    }
}

static void look_for_request(struct coordinator *coordinator) {
    struct control *control = coordinator->control;
    if (control->trip || control->serving || coordinator_now(coordinator) < control->next_look_ns ||
        coordinator_is_decided(coordinator))
        return;
    control->next_look_ns = coordinator_now(coordinator) + POLL_NS;
    control->trip = allocate(1, sizeof *control->trip);
    *control->trip =
        (struct trip){.errand = {.work = make_trip, .done = on_trip_made, .owner = coordinator},
                      .office = office_keep(coordinator->office),
                      .console = coordinator->setup.services->console};
    errand_run(coordinator->setup.services->errands, &control->trip->errand);
}

static void on_change(uv_fs_event_t *watch, const char *name, int events, int status) {
    (void)events, (void)status;
    struct coordinator *coordinator = watch->data;
    if (name && !ends_with(name, ".ask"))
        return;
    coordinator->control->next_look_ns = 0;
    look_for_request(coordinator);
}

void control_open(struct coordinator *coordinator) {
    if (!coordinator->control) {
        coordinator->control = allocate(1, sizeof *coordinator->control);
        uv_fs_event_init(coordinator->setup.services->loop, &coordinator->control->watch);
        coordinator->control->watch.data = coordinator;
    }
    /* If this fails, requests are only slower. */
    uv_fs_event_stop(&coordinator->control->watch);
    uv_fs_event_start(&coordinator->control->watch, on_change, mailbox_of(coordinator->office).text,
                      0);
}

static void free_control(uv_handle_t *watch) {
    free(watch);
}

void control_close(struct coordinator *coordinator) {
    struct control *control = coordinator->control;
    if (!control)
        return;
    errand_abandon((struct errand *)control->trip);
    free_trip(control->serving);
    buffer_free(&control->stacks);
    uv_close((uv_handle_t *)&control->watch, free_control);
}

static void answer(struct coordinator *coordinator, json_t *object) {
    struct control *control = coordinator->control;
    control->trip = control->serving;
    control->serving = NULL;
    control->trip->answer = must_have(json_dumps(object, JSON_COMPACT));
    json_decref(object);
    control->next_look_ns = 0; /* Another may be waiting. */
    errand_run(coordinator->setup.services->errands, &control->trip->errand);
}

static void answer_with_stacks(struct coordinator *coordinator) {
    struct control *control = coordinator->control;
    if (control->stacks_due > 0)
        buffer_puts(&control->stacks, "(some machines did not answer)\n");
    control->stacks_due = 0;
    answer(coordinator, json_pack("{so}", "stacks",
                                  json_text(buffer_text(&control->stacks), control->stacks.size)));
    buffer_free(&control->stacks);
}

void control_take_stacks(struct coordinator *coordinator, const char *text) {
    struct control *control = coordinator->control;
    if (!control || control->stacks_due == 0)
        return;
    buffer_puts(&control->stacks, text);
    if (--control->stacks_due == 0)
        answer_with_stacks(coordinator);
}

static void ask_for_stacks(struct coordinator *coordinator) {
    coordinator->control->stacks_due = coordinator->attempt.places;
    coordinator->control->stacks_deadline_ns = coordinator_now(coordinator) + STACKS_NS;
    command_attempt(coordinator, (struct message){.kind = COMMAND_STACKS});
}

static int check_size(const struct coordinator *coordinator, int workers, struct fault *fault) {
    const struct membership *membership = &coordinator->membership;
    const struct plan *plan = coordinator->setup.plan;
    int least = membership_least(membership), capacity = membership_capacity(membership, workers);
    if (membership->roster.most == 1)
        return plan_check_workers(plan, workers, fault);
    if (workers == coordinator->attempt.world)
        return 0;
    /* What fixes this launcher's number, such as MPI, fixes that of all. */
    if ((plan->wants_mpi || plan->placement.per_task) &&
        plan_check_workers(plan, plan->workers > 1 ? 1 : 2, fault) < 0)
        return -1;
    if (workers < least)
        return fail(fault, "the job needs %d machines, each with a worker; see --nodes MIN:MAX",
                    least);
    if (workers > capacity)
        return fail(fault, "the job's machines have room for %d workers%s", capacity,
                    plan->gpus > 0 ? ", one for each GPU" : "");
    return 0;
}

static int resize(struct coordinator *coordinator, const char *number, struct fault *fault) {
    struct membership *membership = &coordinator->membership;
    int64_t workers = 0;
    int now = coordinator->attempt.world;
    if (!number_parse_count(number, &workers) || workers < 1 ||
        workers > (int64_t)MOST_WORKERS * membership->roster.most)
        return fail(fault, "a machine has 1 to %d workers", MOST_WORKERS);
    if (coordinator->attempt.samples[0].has_own_state)
        return fail(fault,
                    "the program has state for each worker, which ties the run to their number");
    if (check_size(coordinator, (int)workers, fault) < 0)
        return -1;
    if (workers == now && (membership->workers == 0 || membership->workers == now))
        return 0;
    say(coordinator, "note", "resizing from %d to %d worker%s", now, (int)workers,
        plural((uint64_t)workers));
    membership_resize(membership, (int)workers, coordinator_now(coordinator));
    effects_carry_out(coordinator);
    return 0;
}

static bool is_training(const struct coordinator *coordinator) {
    return coordinator->attempt.world > 0 &&
           outcome_lead(&coordinator->attempt)->stage == STAGE_TRAINING;
}

static void ask_to_save(struct coordinator *coordinator) {
    struct control *control = coordinator->control;
    command(coordinator, 0, (struct message){.kind = COMMAND_SAVE});
    control->step_to_save = outcome_lead(&coordinator->attempt)->step;
    control->owes_save = true;
    control->asked_attempt = coordinator->membership.attempt;
}

/* A request is lost with the attempt that it was made of. */
static void renew_save(struct coordinator *coordinator) {
    struct control *control = coordinator->control;
    if (coordinator->run.has_checkpoint && coordinator->run.saved_step >= control->step_to_save)
        control->owes_save = false;
    if (control->owes_save && control->asked_attempt != coordinator->membership.attempt &&
        is_training(coordinator) &&
        outcome_lead(&coordinator->attempt)->step >= control->step_to_save)
        ask_to_save(coordinator);
}

static int obey(struct coordinator *coordinator, const char *request, struct fault *fault) {
    if (strcmp(request, "status") == 0)
        return 0;
    if (strcmp(request, "stop") == 0) {
        say(coordinator, "note", "accel-ctl asks for a stop");
        effects_of(coordinator, (struct event){.kind = EVENT_SIGNAL, .code = SIGTERM});
        return 0;
    }
    if (!supervisor_is_calm(&coordinator->membership.supervisor))
        return fail(fault, "the job is starting or stopping its workers; try again");
    if (!is_training(coordinator))
        return fail(fault, "the program is not in the runtime's training loop");
    if (coordinator->attempt.samples[0].service != SERVICE_FULL)
        return fail(fault,
                    "the script keeps its own state, so accel can neither save nor resize it");
    if (starts_with(request, "resize "))
        return resize(coordinator, request + strlen("resize "), fault);
    if (strcmp(request, "save") != 0)
        return fail(fault, "the job's accel " ACCEL_RELEASE " does not know that request");
    ask_to_save(coordinator);
    return 0;
}

void control_on_fresh_samples(struct coordinator *coordinator) {
    const struct control *control = coordinator->control;
    const struct supervisor *supervisor = &coordinator->membership.supervisor;
    if (!control || !control->serving || control->stacks_due > 0 ||
        coordinator_is_decided(coordinator))
        return;
    const char *request = buffer_text(&control->serving->request);
    struct fault fault;
    if (strcmp(request, "stacks") == 0 && supervisor->phase == SUPERVISING &&
        supervisor->cause.kind == CAUSE_NONE)
        ask_for_stacks(coordinator);
    else if (obey(coordinator, request, &fault) < 0)
        answer(coordinator, json_pack("{ss}", "error", fault.text));
    else
        answer(coordinator, status_describe(coordinator));
}

void control_tick(struct coordinator *coordinator) {
    const struct control *control = coordinator->control;
    if (!control)
        return;
    renew_save(coordinator);
    look_for_request(coordinator);
    if (control->stacks_due > 0 && coordinator_now(coordinator) > control->stacks_deadline_ns)
        answer_with_stacks(coordinator);
}
