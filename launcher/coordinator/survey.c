#include "launcher/coordinator/survey.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher/coordinator/conclusion.h"
#include "launcher/coordinator/control.h"
#include "launcher/coordinator/effects.h"
#include "launcher/coordinator/lease_file.h"
#include "launcher/coordinator/speech.h"
#include "launcher/system/mailbox.h"

#define SURVEY_EVERY_NS (2 * NS_PER_S)
#define SECOND_LOOK_NS (750 * NS_PER_MS)
/* A server that keeps a survey waiting must not hold up a stop. */
#define PATIENCE_NS NS_PER_S

struct look {
    struct errand errand;
    struct office *office; /* for its descriptors */
    struct console *console;
    struct run_folder folder;
    struct lease lease;
    bool has_control, may_restore, precedes_sweep;
    bool is_deposed;
    int result; /* of run_folder_locate, as are the next two */
    struct path found;
    struct fault fault;
    bool has_lost_files;
    bool reopened_events, reopened_timings, remade_control;
};

struct opening {
    struct errand errand;
    struct office closed, *office;
    struct fault fault;
};

struct survey {
    struct errand *look, *opening;
    int64_t next_look_ns;
    bool has_lost_files;  /* at the last look */
    int64_t sweep_due_ns; /* NEVER unless EVENT_SWEPT is being held back */
    int swept_attempt;
};

void survey_introduce_folder(struct coordinator *coordinator, int member) {
    struct message folder = message_with_text(COMMAND_FOLDER, coordinator->run.folder.text);
    folder.body.able = true;
    if (coordinator->office->is_open)
        command(coordinator, member, folder);
}

static void introduce_to_all(struct coordinator *coordinator) {
    for (int member = 0; member < coordinator->membership.roster.room; member++)
        survey_introduce_folder(coordinator, member);
}

static void move_in(struct coordinator *coordinator) {
    const struct office *office = coordinator->office;
    coordinator->run.folder = office->folder.shown;
    if (office->mailbox_warning.text[0])
        say(coordinator, "warning", "%s, so accel-ctl cannot reach this job",
            office->mailbox_warning.text);
    else
        control_open(coordinator);
    if (!settings_has(coordinator->settings, LAUNCH_RUN_DIR) && !coordinator->setup.is_successor)
        say(coordinator, NULL, "run folder %s", office->folder.shown.text);
    if (office->lock_warning.text[0])
        say(coordinator, "warning", "%s", office->lock_warning.text);
    introduce_to_all(coordinator);
}

void survey_open(struct coordinator *coordinator) {
    coordinator->survey = allocate(1, sizeof *coordinator->survey);
    coordinator->survey->sweep_due_ns = NEVER;
    if (coordinator->office->is_open)
        move_in(coordinator);
}

void survey_close(struct coordinator *coordinator) {
    errand_abandon(coordinator->survey->look);
    errand_abandon(coordinator->survey->opening);
    free(coordinator->survey);
}

static void open_office(struct errand *errand) {
    struct opening *opening = (struct opening *)errand;
    opening->office = office_open_late(&opening->closed, &opening->fault);
}

static void on_office_opened(struct errand *errand) {
    struct opening *opening = (struct opening *)errand;
    struct coordinator *coordinator = errand->owner;
    if (coordinator)
        coordinator->survey->opening = NULL;
    if (!coordinator || coordinator_is_decided(coordinator)) {
        office_release(opening->office, NULL);
    } else if (opening->office) {
        opening->office->next_log_number = coordinator->office->next_log_number;
        office_release(coordinator->office, NULL);
        coordinator->office = opening->office;
        move_in(coordinator);
    } else {
        command_attempt(coordinator, message_with_text(COMMAND_FOLDER, opening->fault.text));
    }
    free(opening);
}

void survey_provide_folder(struct coordinator *coordinator) {
    if (coordinator->office->is_open || coordinator->survey->opening)
        return;
    struct opening *opening = allocate(1, sizeof *opening);
    opening->errand =
        (struct errand){.work = open_office, .done = on_office_opened, .owner = coordinator};
    opening->closed = *coordinator->office;
    if (opening->closed.lease.term > 0)
        opening->closed.lease = conclusion_describe_lease(coordinator, LEASE_HELD);
    coordinator->survey->opening = &opening->errand;
    errand_run(coordinator->setup.services->errands, &opening->errand);
}

/* The descriptor keeps its number, since lines may be queued for it. */
static bool reopen(const struct run_folder *folder, const char *name, int fd) {
    int new_fd = office_open_record(folder, name);
    bool done = new_fd >= 0 && dup3(new_fd, fd, O_CLOEXEC) >= 0;
    close_fd(&new_fd);
    return done;
}

static void take_look(struct errand *errand) {
    struct look *look = (struct look *)errand;
    const struct run_folder *folder = &look->folder;
    const struct office *office = look->office;
    look->result = run_folder_locate(folder, &look->found, &look->fault);
    if (look->result < 0)
        return;
    bool lock = run_folder_has_lost(folder, LOCK_FILE, folder->lock_fd),
         events = run_folder_has_lost(folder, EVENTS_FILE, office->events_fd),
         timings = run_folder_has_lost(folder, TIMINGS_FILE, office->timings_fd),
         control = look->has_control && faccessat(folder->fd, CONTROL_FOLDER, F_OK, 0) < 0;
    look->has_lost_files = lock || events || timings || control;
    /* Only now, since a successor takes the lease before it replaces those files. */
    look->is_deposed = look->lease.term > 0 && lease_is_superseded(folder->fd, look->lease.term);
    if (look->lease.term > 0 && !look->is_deposed)
        lease_renew(folder->fd, &look->lease, look->may_restore);
    if (!look->may_restore || look->is_deposed)
        return;
    if (lock)
        run_folder_restore_lock(folder);
    look->reopened_events = events && reopen(folder, EVENTS_FILE, office->events_fd);
    look->reopened_timings = timings && reopen(folder, TIMINGS_FILE, office->timings_fd);
    look->remade_control = control && mkdirat(folder->fd, CONTROL_FOLDER, 0700) == 0;
}

static void follow(struct coordinator *coordinator, const struct path *now) {
    struct run_folder *folder = &coordinator->office->folder;
    say(coordinator, "note", "the run folder %s has been moved to %s; the job goes on there",
        folder->path.text, now->text);
    coordinator->run.folder = folder->shown = folder->path = *now;
    coordinator->run.folder_moved = true;
    introduce_to_all(coordinator);
}

static void say_reopened(struct coordinator *coordinator, const char *name) {
    say(coordinator, "warning",
        "%s has been removed or replaced by another program, and may lack earlier lines; it goes "
        "on",
        name);
}

static void take_findings(struct coordinator *coordinator, const struct look *look) {
    coordinator->survey->has_lost_files = look->has_lost_files;
    if (look->has_lost_files && look->lease.term == 0)
        coordinator->survey->next_look_ns += SECOND_LOOK_NS - SURVEY_EVERY_NS;
    if (look->result == 0 && strcmp(look->found.text, look->folder.path.text) != 0)
        follow(coordinator, &look->found);
    if (look->reopened_events)
        say_reopened(coordinator, EVENTS_FILE);
    if (look->reopened_timings)
        say_reopened(coordinator, TIMINGS_FILE);
    if (look->remade_control)
        control_open(coordinator);
    if (look->result != RUN_FOLDER_REMOVED)
        return;
    coordinator->run.folder_removed = true;
    say(coordinator, "warning",
        "%s, with all that was saved in it; the job can neither save nor restart",
        look->fault.text);
    effects_of(coordinator, (struct event){.kind = EVENT_FOLDER_REMOVED});
}

static void hand_sweep_on(struct coordinator *coordinator) {
    coordinator->survey->sweep_due_ns = NEVER;
    membership_report(&coordinator->membership, 0, coordinator->survey->swept_attempt,
                      (struct event){.kind = EVENT_SWEPT}, coordinator_now(coordinator));
    effects_carry_out(coordinator);
}

static void on_looked(struct errand *errand);

static void begin_look(struct coordinator *coordinator) {
    struct survey *survey = coordinator->survey;
    struct office *office = coordinator->office;
    struct look *look = allocate(1, sizeof *look);
    bool precedes_sweep = survey->sweep_due_ns != NEVER;
    /* Files are not put back at first sight, which would get in the way of a removal of them all.
     */
    *look = (struct look){.errand = {.work = take_look, .done = on_looked, .owner = coordinator},
                          .office = office_keep(office),
                          .console = coordinator->setup.services->console,
                          .folder = office->folder,
                          .has_control = coordinator->control != NULL,
                          .may_restore = survey->has_lost_files || precedes_sweep,
                          .precedes_sweep = precedes_sweep};
    survey->next_look_ns = coordinator_now(coordinator) + SURVEY_EVERY_NS;
    if (office->lease.term > 0) {
        look->lease = conclusion_describe_lease(coordinator, LEASE_HELD);
        survey->next_look_ns += heartbeat_ns(office->lease.timeout_ns) - SURVEY_EVERY_NS;
    }
    look->errand.can_wait = !precedes_sweep;
    survey->look = &look->errand;
    errand_run(coordinator->setup.services->errands, &look->errand);
}

static void on_looked(struct errand *errand) {
    struct look *look = (struct look *)errand;
    struct coordinator *coordinator = errand->owner;
    if (coordinator)
        coordinator->survey->look = NULL;
    /* After the verdict, the next term is our own. */
    if (coordinator && !coordinator_is_decided(coordinator)) {
        if (look->is_deposed)
            leave_office(coordinator, (struct message){.kind = COMMAND_DEPOSED});
        else
            take_findings(coordinator, look);
        bool holds_sweep = coordinator->survey->sweep_due_ns != NEVER && !coordinator->has_left;
        if (holds_sweep && (look->precedes_sweep || coordinator->run.folder_removed))
            hand_sweep_on(coordinator);
        else if (holds_sweep)
            begin_look(coordinator);
    }
    office_release(look->office, look->console);
    free(look);
}

static bool has_folder(const struct coordinator *coordinator) {
    return coordinator->office->is_open && !coordinator->run.folder_removed;
}

void survey_then_sweep(struct coordinator *coordinator) {
    struct survey *survey = coordinator->survey;
    survey->swept_attempt = coordinator->membership.attempt;
    if (survey->sweep_due_ns != NEVER)
        return;
    survey->sweep_due_ns = coordinator_now(coordinator) + PATIENCE_NS;
    if (!has_folder(coordinator))
        hand_sweep_on(coordinator);
    else if (!survey->look)
        begin_look(coordinator);
}

void survey_tick(struct coordinator *coordinator) {
    struct survey *survey = coordinator->survey;
    if (coordinator_now(coordinator) >= survey->sweep_due_ns)
        hand_sweep_on(coordinator);
    if (has_folder(coordinator) && !survey->look && !coordinator_is_decided(coordinator) &&
        coordinator_now(coordinator) >= survey->next_look_ns)
        begin_look(coordinator);
}
