#include "runtime/protocol/link.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/number.h"
#include "config/sources.h"
#include "runtime/protocol/result.h"

static int read_briefing(struct link *link, struct fault *fault) {
    struct link_message message;
    if (link_receive(link->fd, &message, NULL) <= 0 || message.header.kind != LINK_BRIEFING)
        return fail_as(ACCEL_ERROR_PEER, fault, "the job ended before this worker joined it");
    link->briefing = strdup(message.text);
    return link->briefing ? 0 : fail_memory(fault);
}

static int greet_launcher(struct link *link, const char *address, struct settings *settings,
                          int *fds, struct fault *fault) {
    link->fd = link_connect(address, &link->rank);
    if (link->fd < 0)
        return fail_as(ACCEL_ERROR_SYSTEM, fault,
                       "cannot reach the launcher: %s; unset " LINK_VARIABLE " to run alone",
                       strerror(errno));
    link_report(link, LINK_HELLO, 0, 0, NULL);
    struct link_message reply;
    if (link_receive(link->fd, &reply, fds) <= 0)
        return fail_as(ACCEL_ERROR_PEER, fault, "the job ended before this worker joined it");
    if (reply.header.kind != LINK_WELCOME)
        return fail_as(ACCEL_ERROR_SYSTEM, fault, "%s", reply.text);

    struct link_welcome welcome;
    memcpy(&welcome, reply.text, sizeof welcome);
    link->workers = welcome.workers;
    link->first_local = welcome.first_local;
    link->local_workers = welcome.local_workers;
    link->attempt = (uint64_t)welcome.attempt;
    link->warning_signal = welcome.warning_signal;
    link->saved_step = welcome.saved_step;
    link->cores = welcome.cores;
    const char *folder = reply.text + sizeof welcome;
    size_t used = min_u64(sizeof welcome + strlen(folder) + 1, reply.text_size);
    snprintf(link->folder.path.text, sizeof link->folder.path.text, "%.4095s", folder);
    if (run_folder_hold(&link->folder, fault) < 0)
        return ACCEL_ERROR_SYSTEM;
    if (settings_unpack(settings, reply.text + used, reply.text_size - used, fault))
        return ACCEL_ERROR_SETTINGS;
    return welcome.is_replacement ? read_briefing(link, fault) : 0;
}

static void count_members(struct link *link) {
    struct members *members = &link->members;
    members->count = link->workers - members->absent_count;
    members->index = members_below(members, link->rank);
    members->first_local = members_below(members, link->first_local);
    members->local_count =
        members_below(members, link->first_local + link->local_workers) - members->first_local;
}

/* Under another launcher every copy would train the whole run, and none would notice. */
static void warn_of_other_launchers(const struct link *link) {
    static const char *const sizes[] = {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE",
                                        "SLURM_STEP_NUM_TASKS"};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        const char *text = getenv(sizes[i]);
        int64_t size = 0;
        if (text && number_parse_count(text, &size) && size > 1) {
            link_say(link, "%s is %s, but without accel-launch this process trains alone", sizes[i],
                     text);
            return;
        }
    }
}

static int stand_alone(struct link *link, struct settings *settings, int *fds,
                       struct fault *fault) {
    struct fault warning;
    int result = sources_read(settings, NULL, &warning, fault);
    if (warning.text[0])
        link_say(link, "%s", warning.text);
    if (result < 0)
        return ACCEL_ERROR_SETTINGS;
    warn_of_other_launchers(link);
    if (run_folder_open(&link->folder, settings_text(settings, LAUNCH_RUN_DIR), &warning, fault))
        return ACCEL_ERROR_SETTINGS;
    if (warning.text[0])
        link_say(link, "%s", warning.text);
    link_say(link, "run folder %s", link->folder.shown.text);
    fds[0] = board_create(1);
    fds[1] = memfd_create("accel-arena", MFD_CLOEXEC);
    return 0;
}

int link_open(struct link *link, struct settings *settings, struct fault *fault) {
    *link = (struct link){.fd = -1,
                          .workers = 1,
                          .local_workers = 1,
                          .saved_step = -1,
                          .folder = NO_RUN_FOLDER,
                          .phase_since_ns = clock_now_ns()};
    int fds[LINK_FD_COUNT] = {-1, -1};
    const char *address = getenv(LINK_VARIABLE);
    int result = address && *address ? greet_launcher(link, address, settings, fds, fault)
                                     : stand_alone(link, settings, fds, fault);
    link->arena_fd = fds[1];
    count_members(link);
    if (result == 0) {
        link->board = board_map(fds[0], link->local_workers);
        if (link->board && link->arena_fd >= 0)
            link->page = &link->board->pages[link->rank - link->first_local];
        else
            result = fail_as(ACCEL_ERROR_SYSTEM, fault, "cannot set up shared memory: %s",
                             strerror(errno));
    }
    close_fd(&fds[0]);
    return result;
}

void link_close(struct link *link) {
    board_unmap(link->board, link->local_workers);
    close_fd(&link->arena_fd);
    close_fd(&link->fd);
    free(link->briefing);
    run_folder_close(&link->folder);
}

void link_report(const struct link *link, enum link_kind kind, int code, uint64_t number,
                 const char *text) {
    struct link_header header = {.kind = kind, .rank = link->rank, .code = code, .number = number};
    /* If the launcher is gone, its keeper is about to end this process. */
    if (link->fd >= 0)
        link_send(link->fd, header, text, text ? strlen(text) : 0, NULL);
}

PRINTF_LIKE(4, 0)
static void tell_user(const struct link *link, enum link_kind kind, int code, const char *format,
                      va_list arguments) {
    char text[2048];
    vsnprintf(text, sizeof text, format, arguments);
    if (link->fd >= 0)
        link_report(link, kind, code, 0, text);
    else
        fprintf(stderr, "accel: %s\n", text);
}

void link_say(const struct link *link, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    tell_user(link, LINK_NOTE, 0, format, arguments);
    va_end(arguments);
}

void link_warn(const struct link *link, enum warning_topic topic, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    tell_user(link, LINK_WARNING, (int)topic, format, arguments);
    va_end(arguments);
}

enum link_kind link_await_command(const struct link *link) {
    struct link_message command;
    do /* An answer may be left over from a wait that was aborted. */
        if (link_receive(link->fd, &command, NULL) <= 0)
            return LINK_RELEASE;
    while (command.header.kind == LINK_BOOTSTRAP || command.header.kind == LINK_GROUP);
    return command.header.kind;
}

/* No command comes before this worker has offered a rescue, so what arrives is an answer, though
 * perhaps to a wait that has been given up. */
static int await_answer(const struct link *link, bool (*gives_up)(const struct link *),
                        struct link_message *answer, int *fds, struct fault *fault) {
    enum { LOOK_EVERY_MS = 20 };
    while (poll(&(struct pollfd){.fd = link->fd, .events = POLLIN}, 1, LOOK_EVERY_MS) <= 0)
        if (gives_up(link))
            return fail_aborted(fault);
    return link_receive(link->fd, answer, fds) > 0 ? 0 : fail_aborted(fault);
}

int link_enter_group(struct link *link, struct fault *fault) {
    link_report(link, LINK_WANTS_GROUP, 0, 0, NULL);
    struct link_message answer;
    int fds[LINK_FD_COUNT] = {-1, -1};
    do
        if (await_answer(link, link_aborted, &answer, fds, fault) < 0)
            return ACCEL_ERROR_PEER;
    while (answer.header.kind != LINK_GROUP);
    close_fd(&fds[0]);
    close_fd(&link->arena_fd);
    link->arena_fd = fds[1];
    struct members *members = &link->members;
    members->group = (uint32_t)answer.header.number;
    members->follows_loss_in_batch = answer.header.code;
    members->absent_count = (int)min_u64(answer.text_size / sizeof *members->absent, MOST_ABSENT);
    memcpy(members->absent, answer.text, (size_t)members->absent_count * sizeof *members->absent);
    count_members(link);
    /* The members have got unequally far in the last group, and the counts must be comparable. */
    page_set(link->page->collectives, (uint64_t)members->group << 40);
    page_set(link->page->calls, (uint64_t)members->group << 40);
    page_set(link->page->buckets_offered, 0);
    return 0;
}

int link_await_group(struct link *link, struct fault *fault) {
    enum phase interrupted = link_begin_wait(link);
    link_report(link, LINK_AWAITS, 0, link->members.group, NULL);
    for (uint32_t heard; heard = atomic_load(&link->board->bell), !link_interrupted(link);)
        board_sleep(link->board, heard);
    /* Like the time of a restart, this is no part of a step, and must not count as training. */
    link->phase_since_ns = clock_now_ns();
    link_enter(link, interrupted);
    return link_aborted(link) ? fail_aborted(fault) : 0;
}

int link_bootstrap(const struct link *link, bool *able, void *id, size_t size,
                   struct fault *fault) {
    struct link_header header = {
        .kind = LINK_BOOTSTRAP, .rank = link->rank, .code = *able, .number = link->members.group};
    link_send(link->fd, header, id, link->members.index == 0 ? size : 0, NULL);
    struct link_message answer;
    do
        if (await_answer(link, link_interrupted, &answer, NULL, fault) < 0)
            return ACCEL_ERROR_PEER;
    while (answer.header.kind != LINK_BOOTSTRAP || answer.header.number != header.number);
    *able = answer.header.code && answer.text_size == size;
    if (*able)
        memcpy(id, answer.text, size);
    return 0;
}

bool link_await_interruption(const struct link *link) {
    for (int looks = 0; looks < 500 && !link_interrupted(link); looks++)
        usleep(10000);
    return link_interrupted(link);
}

enum phase link_enter(struct link *link, enum phase phase) {
    enum phase left = page_get(link->page->phase);
    int64_t now = clock_now_ns();
    page_add(link->page->phase_ns[left], now - link->phase_since_ns);
    page_set(link->page->phase, phase);
    link->phase_since_ns = now;
    return left;
}
