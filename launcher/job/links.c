/* The launcher's end of the workers' control sockets, and the shared memory that it hands out. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "launcher/job/state.h"
#include "launcher/nodes/nodes.h"
#include "runtime/include/accel.h"
#include "runtime/protocol/protocol.h"

/* When many crash at once, the first few say it all. */
enum { MOST_CRASHES_READ = 8 };

struct connection {
    struct job *job;
    struct watch *socket;
    pid_t peer;
    int rank; /* -1 until it has joined */
    struct connection *next, **place;
};

static void drop(void *context) {
    struct connection *connection = context;
    struct job *job = connection->job;
    int rank = connection->rank;
    *connection->place = connection->next;
    if (connection->next)
        connection->next->place = connection->place;
    watch_close(&connection->socket);
    free(connection);
    if (rank < 0)
        return;

    struct worker *worker = &job->attempt.workers[rank];
    const struct status_page *page = attempt_page(&job->attempt, rank);
    worker->link = NULL;
    worker->stage = page_get(page->stage);
    worker->step = page_get(page->step);
    if (!job->attempt.aborted)
        worker->phase = page_get(page->phase);
    if (page_get(page->service) != SERVICE_FULL)
        return;
    job_event(job, (struct event){EVENT_LEFT, rank, (int)page_get(page->stage),
                                  page_get(page->steps_here) > 0 ? page_get(page->step) : 0});
}

static int share_memory(struct job *job, struct fault *fault) {
    struct attempt *attempt = &job->attempt;
    if (attempt->arena_fd < 0)
        attempt->arena_fd = memfd_create("accel-arena", MFD_CLOEXEC);
    return attempt->arena_fd < 0 ? fail(fault, "cannot make shared memory: %s", strerror(errno))
                                 : 0;
}

static int admit(struct job *job, const struct link_header *hello, struct fault *fault) {
    if (hello->version != LINK_VERSION)
        return fail(fault,
                    "the program's runtime speaks version %u of the link and this launcher version "
                    "%d; link it dynamically and leave launch.inject on",
                    hello->version, LINK_VERSION);
    if (!attempt_has(&job->attempt, hello->rank))
        return fail(fault, "this launcher has no rank %d", hello->rank);
    if (job->attempt.workers[hello->rank].runtime_pid)
        return fail(fault,
                    "rank %d has already opened its run, and a launch has only one; to run "
                    "alone, unset " LINK_VARIABLE,
                    hello->rank);
    if (!job->has_folder) {
        if (records_open_folder(job, fault) < 0)
            return -1;
        records_begin_attempt(job);
    }
    /* The program may have taken long to get here, and the welcome gives it the folder's path. */
    return folder_find(job, fault) < 0 ? -1 : share_memory(job, fault);
}

/* False if the connection is to be dropped. */
static bool welcome(struct connection *connection, const struct link_header *hello) {
    struct job *job = connection->job;
    struct attempt *attempt = &job->attempt;
    int fd = connection->socket->fd;
    struct fault fault;
    if (attempt->aborted || attempt->sweeping)
        return false;
    if (admit(job, hello, &fault) < 0) {
        link_send(fd, (struct link_header){.kind = LINK_REFUSED}, fault.text, strlen(fault.text),
                  NULL);
        return false;
    }
    connection->rank = hello->rank;
    attempt->workers[hello->rank].link = connection;
    attempt->workers[hello->rank].runtime_pid = connection->peer;

    job->uses_runtime = true;

    struct link_welcome facts = {attempt->world,
                                 attempt->first,
                                 job->plan->workers,
                                 job->attempt_number,
                                 job->plan->request->hardware->cores,
                                 signals_warning(job),
                                 job->has_checkpoint ? (int64_t)job->saved_step : -1};
    struct buffer text = {0};
    buffer_append(&text, &facts, sizeof facts);
    buffer_append(&text, job->folder.path.text, strlen(job->folder.path.text) + 1);
    settings_pack(job->settings, &text);
    link_send(fd, (struct link_header){.kind = LINK_WELCOME}, text.data, text.size,
              (int[]){attempt->board_fd, attempt->arena_fd});
    buffer_free(&text);
    job_event(job, (struct event){.kind = EVENT_JOINED, .rank = hello->rank});
    return true;
}

/* The process waits in its signal handler until the connection is dropped. */
static void examine_crash(struct connection *connection, const struct link_header *crash) {
    struct job *job = connection->job;
    bool wanted = crash->version == LINK_VERSION && attempt_has(&job->attempt, crash->rank) &&
                  !job->attempt.diagnosing && job->attempt.crashes_read++ < MOST_CRASHES_READ;
    if (!wanted) {
        drop(connection);
        return;
    }
    watch_pause(connection->socket, true);
    pid_t *pids = allocate((size_t)job->plan->workers, sizeof *pids);
    pids[crash->rank - job->attempt.first] = connection->peer;
    stacks_read(job, pids, (pid_t)crash->number, drop, connection);
    free(pids);
}

static void remember(char **place, const char *text) {
    if (!*place && *text)
        *place = format_text("%s", text);
}

static void note_commit(struct job *job, const struct link_message *message) {
    job->has_checkpoint = true;
    job->saved_step = message->header.number;
    if (message->header.code)
        records_event(job, "checkpoint",
                      json_pack("{sI so}", "step", (json_int_t)job->saved_step, "kind",
                                json_text(message->text, message->text_size)));
}

int bootstrap_add(struct bootstrap *bootstrap, bool able, const void *id, size_t size) {
    bootstrap->vetoed |= !able;
    if (bootstrap->id.size == 0 && size <= LINK_MOST_TEXT)
        buffer_append(&bootstrap->id, id, size);
    return ++bootstrap->answers;
}

static void take_bootstrap(struct job *job, const struct link_message *message) {
    struct bootstrap *here = &job->attempt.bootstrap_here;
    if (bootstrap_add(here, message->header.code, message->text, message->text_size) !=
        job->plan->workers)
        return;
    if (job->coordinator)
        coordinator_take_bootstrap(job, !here->vetoed, here->id.data, here->id.size);
    else if (job->follower)
        follower_send_bootstrap(job, here);
}

void links_finish_bootstrap(struct job *job, bool able, const void *id, size_t size) {
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++) {
        const struct connection *link = job->attempt.workers[rank].link;
        if (link)
            link_send(link->socket->fd, (struct link_header){.kind = LINK_BOOTSTRAP, .code = able},
                      id, size, NULL);
    }
}

static void handle_message(struct job *job, int rank, const struct link_message *message) {
    struct attempt *attempt = &job->attempt;
    int code = message->header.code;
    switch (message->header.kind) {
    case LINK_NOTE:
        records_say(job, "note", "%s", message->text);
        break;
    case LINK_STARTED:
        job->has_checkpoint = code != 0;
        job->saved_step = message->header.number;
        break;
    case LINK_COMMITTED:
        note_commit(job, message);
        break;
    case LINK_FINISHED:
        job->finished = true;
        break;
    case LINK_STOPPING:
        job_event(job, (struct event){EVENT_STOPPING, rank, code, 0});
        break;
    case LINK_FAILED:
        remember(&attempt->workers[rank].error, message->text);
        attempt->workers[rank].error_code = code;
        job_event(job,
                  (struct event){code == ACCEL_ERROR_HARDWARE ? EVENT_FAULTED : EVENT_FAILED, rank,
                                 code == ACCEL_ERROR_SETTINGS ? EXIT_WRONG_SETTING : 1, 0});
        break;
    case LINK_OFFER:
        attempt->workers[rank].released = true;
        remember(&attempt->why_no_rescue, message->text);
        job_event(job, (struct event){EVENT_OFFER, rank, code, message->header.number});
        break;
    case LINK_RESCUED:
        attempt->workers[rank].rescuing = false;
        attempt->rescued = code != 0;
        if (code && attempt->first > 0)
            attempt->step_left_aside = message->header.number;
        remember(&attempt->why_no_rescue, message->text);
        job_event(job, (struct event){EVENT_RESCUED, rank, code, message->header.number});
        break;
    case LINK_STATELESS:
        job_event(job, (struct event){.kind = EVENT_STATELESS, .rank = rank});
        break;
    case LINK_BOOTSTRAP:
        take_bootstrap(job, message);
        break;
    default:
        break;
    }
}

static void read_messages(void *context) {
    struct connection *connection = context;
    struct link_message message;
    for (;;) {
        int result = link_receive(connection->socket->fd, &message, NULL);
        if (result < 0 && errno == EAGAIN)
            return;
        if (result > 0 && connection->rank >= 0) {
            handle_message(connection->job, connection->rank, &message);
        } else if (result > 0 && message.header.kind == LINK_CRASHED) {
            examine_crash(connection, &message.header);
            return;
        } else if (result <= 0 || message.header.kind != LINK_HELLO ||
                   !welcome(connection, &message.header)) {
            drop(connection);
            return;
        }
    }
}

static void on_connection(void *context) {
    struct job *job = context;
    struct attempt *attempt = &job->attempt;
    pid_t peer = 0;
    int fd = link_accept(attempt->listener->fd, &peer);
    if (fd < 0)
        return;
    struct connection *connection = allocate(1, sizeof *connection);
    *connection =
        (struct connection){.job = job,
                            .socket = watch_start(&job->loop, fd, read_messages, connection),
                            .peer = peer,
                            .rank = -1,
                            .next = attempt->connections,
                            .place = &attempt->connections};
    if (connection->next)
        connection->next->place = &connection->next;
    attempt->connections = connection;
}

int links_open(struct job *job) {
    struct attempt *attempt = &job->attempt;
    uint64_t unique = (uint64_t)clock_now_ns();
    if (getrandom(&unique, sizeof unique, GRND_NONBLOCK) < 0)
        unique ^= (uint64_t)getpid() << 40;
    snprintf(attempt->link_name, sizeof attempt->link_name, "accel-%016" PRIx64, unique);
    attempt->board_fd = board_create(job->plan->workers);
    attempt->board =
        attempt->board_fd < 0 ? NULL : board_map(attempt->board_fd, job->plan->workers);
    int fd = attempt->board ? link_listen(attempt->link_name) : -1;
    if (fd >= 0)
        attempt->listener = watch_start(&job->loop, fd, on_connection, job);
    return fd < 0 ? -1 : 0;
}

void links_catch_up(struct job *job, int rank) {
    if (job->attempt.workers[rank].link)
        read_messages(job->attempt.workers[rank].link);
}

void links_order(struct job *job, int rank, int kind) {
    const struct connection *link = job->attempt.workers[rank].link;
    if (link)
        link_send(link->socket->fd, (struct link_header){.kind = (uint32_t)kind}, NULL, 0, NULL);
}

void links_close(struct job *job) {
    struct attempt *attempt = &job->attempt;
    watch_close(&attempt->listener);
    for (int rank = job->attempt.first; rank < job->attempt.end; rank++)
        links_catch_up(job, rank);
    for (struct connection *next = attempt->connections; next;) {
        struct connection *connection = next;
        next = connection->next;
        drop(connection);
    }
    close_fd(&attempt->board_fd);
    close_fd(&attempt->arena_fd);
}
