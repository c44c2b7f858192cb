#include "launcher/agent/links.h"

#include <errno.h>
#include <inttypes.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "launcher/agent/reporting.h"
#include "launcher/agent/runtime_news.h"
#include "launcher/agent/stacks.h"
#include "launcher/agent/visit.h"

/* When many crash at once, the first few say it all. */
enum { MOST_CRASHES_READ = 8 };

struct connection {
    struct agent *agent;
    struct watch *socket;
    pid_t peer;
    int rank;     /* -1 until it has joined */
    int wanted;   /* the rank for which it waits to be welcomed, or -1 */
    bool visited; /* a visit to the run folder has begun since its hello */
    struct connection *next, **place;
};

struct links {
    char name[48];
    struct watch *listener;
    struct connection *connections;
    int board_fd, arena_fd;
    struct errand *visit;
    bool has_asked_for_folder;
    struct bootstrap bootstrap;
};

struct folder_errand {
    struct errand errand;
    struct visit visit;
};

static void drop(void *context) {
    struct connection *connection = context;
    struct agent *agent = connection->agent;
    int rank = connection->rank;
    *connection->place = connection->next;
    if (connection->next)
        connection->next->place = connection->place;
    watch_close(&connection->socket);
    free(connection);
    if (rank < 0)
        return;

    struct worker *worker = attempt_worker(&agent->attempt, rank);
    const struct status_page *page = attempt_page(&agent->attempt, rank);
    worker->link = NULL;
    worker->facts.stage = page_get(page->stage);
    worker->facts.step = page_get(page->step);
    if (!agent->attempt.aborted)
        worker->facts.phase = page_get(page->phase);
    uint32_t open_batch = page_get(page->open_batch);
    if (open_batch > 0 && agent->attempt.is_recoverable)
        tell_event(agent,
                   (struct event){EVENT_IN_BATCH, rank, (int)open_batch, worker->facts.step});
    if (page_get(page->service) == SERVICE_FULL)
        tell_of_rank(agent, EVENT_LEFT, rank, (int)worker->facts.stage,
                     page_get(page->steps_here) > 0 ? worker->facts.step : 0);
    else
        tell_facts(agent, rank);
}

static void refuse(struct connection *connection, const char *why) {
    link_send(connection->socket->fd, (struct link_header){.kind = LINK_REFUSED}, why, strlen(why),
              NULL);
    drop(connection);
}

static int provide_arena(struct links *links, struct fault *fault) {
    if (links->arena_fd < 0)
        links->arena_fd = memfd_create("accel-arena", MFD_CLOEXEC);
    return links->arena_fd < 0 ? fail(fault, "cannot make shared memory: %s", strerror(errno)) : 0;
}

static int admit(struct attempt *attempt, int rank, struct fault *fault) {
    if (attempt_worker(attempt, rank)->facts.runtime_pid)
        return fail(fault,
                    "rank %d has already opened its run, and a launch has only one; to run "
                    "alone, unset " LINK_VARIABLE,
                    rank);
    return provide_arena(attempt->links, fault);
}

static void welcome(struct connection *connection) {
    struct agent *agent = connection->agent;
    struct attempt *attempt = &agent->attempt;
    struct fault fault;
    if (attempt->aborted || attempt->sweeping) {
        drop(connection);
        return;
    }
    if (admit(attempt, connection->wanted, &fault) < 0) {
        refuse(connection, fault.text);
        return;
    }
    connection->rank = connection->wanted;
    connection->wanted = -1;
    attempt_worker(attempt, connection->rank)->link = connection;
    attempt_worker(attempt, connection->rank)->facts.runtime_pid = connection->peer;
    agent->uses_runtime = true;

    struct link_welcome facts = {.workers = attempt->start.world,
                                 .first_local = attempt->first,
                                 .local_workers = attempt->start.workers,
                                 .attempt = attempt->number,
                                 .cores = agent->plan->request->hardware->cores,
                                 .warning_signal = plan_warning_signal(agent->plan),
                                 .saved_step = attempt->start.saved_step,
                                 .is_replacement =
                                     attempt_worker(attempt, connection->rank)->is_replacement};
    const char *folder = agent->site.folder.path.text;
    struct buffer text = {0};
    buffer_append(&text, &facts, sizeof facts);
    buffer_append(&text, folder, strlen(folder) + 1);
    settings_pack(agent->settings, &text);
    link_send(connection->socket->fd, (struct link_header){.kind = LINK_WELCOME}, text.data,
              text.size, (int[]){attempt->links->board_fd, attempt->links->arena_fd});
    buffer_free(&text);
    if (facts.is_replacement)
        links_send(attempt, connection->rank, (struct link_header){.kind = LINK_BRIEFING},
                   attempt->briefing.data, attempt->briefing.size);
    tell_of_rank(agent, EVENT_JOINED, connection->rank, 0, 0);
}

static void make_visit(struct errand *errand) {
    visit_make(&((struct folder_errand *)errand)->visit);
}

static void on_visited(struct errand *errand);

/* The program may have taken long to get here, and the welcome gives it the folder's path. */
static void visit_folder(struct agent *agent) {
    struct links *links = agent->attempt.links;
    if (links->visit)
        return;
    if (agent->site.folder.fd < 0 && !agent->folder_name.text[0]) {
        if (!links->has_asked_for_folder)
            tell(agent, (struct message){.kind = REPORT_WANTS_FOLDER});
        links->has_asked_for_folder = true;
        return;
    }
    for (struct connection *connection = links->connections; connection;
         connection = connection->next)
        connection->visited = connection->wanted >= 0;
    struct folder_errand *task = allocate(1, sizeof *task);
    task->errand = (struct errand){.work = make_visit, .done = on_visited, .owner = agent};
    visit_prepare(&task->visit, agent, true);
    links->visit = &task->errand;
    errand_run(agent->setup.services->errands, &task->errand);
}

/* Returns whether any hello is left, which came during the visit. */
static bool answer_hellos(struct links *links, const char *refusal) {
    bool any_left = false;
    for (struct connection *next = links->connections; next;) {
        struct connection *connection = next;
        next = connection->next;
        if (connection->wanted < 0)
            continue;
        if (refusal)
            refuse(connection, refusal);
        else if (connection->visited)
            welcome(connection);
        else
            any_left = true;
    }
    return any_left;
}

static void on_visited(struct errand *errand) {
    struct visit *visit = &((struct folder_errand *)errand)->visit;
    struct agent *agent = errand->owner;
    visit_finish(visit, agent);
    if (agent) {
        agent->attempt.links->visit = NULL;
        if (answer_hellos(agent->attempt.links, visit->result < 0 ? visit->fault.text : NULL))
            visit_folder(agent);
    }
    free(errand);
}

void links_take_folder(struct agent *agent, const char *refusal) {
    if (agent->attempt.stage != RUNNING)
        return;
    agent->attempt.links->has_asked_for_folder = false;
    if (refusal)
        answer_hellos(agent->attempt.links, refusal);
    else if (agent->site.folder.fd < 0 && agent->folder_name.text[0])
        visit_folder(agent);
}

static void take_hello(struct connection *connection, const struct link_header *hello) {
    struct fault fault;
    if (hello->version != LINK_VERSION) {
        fault_set(&fault,
                  "the program's runtime speaks version %u of the link and this launcher version "
                  "%d; link it dynamically and leave launch.inject on",
                  hello->version, LINK_VERSION);
        refuse(connection, fault.text);
    } else if (!attempt_has(&connection->agent->attempt, hello->rank)) {
        fault_set(&fault, "this launcher has no rank %d", hello->rank);
        refuse(connection, fault.text);
    } else {
        connection->wanted = hello->rank;
        visit_folder(connection->agent);
    }
}

/* The process waits in its signal handler until the connection is dropped. */
static void examine_crash(struct connection *connection, const struct link_header *crash) {
    struct attempt *attempt = &connection->agent->attempt;
    bool wanted = crash->version == LINK_VERSION && attempt_has(attempt, crash->rank) &&
                  !attempt->diagnosing && attempt->crashes_read++ < MOST_CRASHES_READ;
    if (!wanted) {
        drop(connection);
        return;
    }
    watch_pause(connection->socket, true);
    pid_t *pids = allocate((size_t)attempt->start.workers, sizeof *pids);
    pids[crash->rank - attempt->first] = connection->peer;
    stacks_read(connection->agent, pids, (pid_t)crash->number, drop, connection);
    free(pids);
}

static void answer_with_group(struct agent *agent, int rank) {
    struct attempt *attempt = &agent->attempt;
    struct worker *worker = attempt_worker(attempt, rank);
    struct fault fault;
    if (!worker->wants_group || worker->is_absent || !worker->link)
        return;
    worker->wants_group = false;
    if (provide_arena(attempt->links, &fault) < 0) {
        tell_text(agent, TEXT_WHY_NO_RECOVERY, rank, fault.text, strlen(fault.text));
        tell_of_rank(agent, EVENT_CANNOT_RECOVER, rank, 0, 0);
        return;
    }
    struct link_header header = {
        .kind = LINK_GROUP, .code = attempt->group.lost_in_batch, .number = attempt->group.number};
    link_send(worker->link->socket->fd, header, attempt->absent.data, attempt->absent.size,
              (int[]){attempt->links->board_fd, attempt->links->arena_fd});
}

void links_begin_group(struct agent *agent) {
    close_fd(&agent->attempt.links->arena_fd);
    for (int rank = agent->attempt.first; rank < agent->attempt.end; rank++)
        answer_with_group(agent, rank);
}

static void read_messages(void *context) {
    struct connection *connection = context;
    struct agent *agent = connection->agent;
    struct link_message message;
    int result = 0;
    while ((result = link_receive(connection->socket->fd, &message, NULL)) > 0 &&
           connection->rank >= 0) {
        runtime_news_take(agent, connection->rank, &message, &agent->attempt.links->bootstrap);
        answer_with_group(agent, connection->rank);
    }
    bool is_first = result > 0 && connection->wanted < 0;
    if (is_first && message.header.kind == LINK_CRASHED)
        examine_crash(connection, &message.header);
    else if (is_first && message.header.kind == LINK_HELLO)
        take_hello(connection, &message.header);
    else if (result >= 0 || errno != EAGAIN)
        drop(connection);
}

static void on_connection(void *context) {
    struct agent *agent = context;
    struct links *links = agent->attempt.links;
    pid_t peer = 0;
    int fd = link_accept(links->listener->fd, &peer);
    if (fd < 0)
        return;
    struct connection *connection = allocate(1, sizeof *connection);
    *connection = (struct connection){
        .agent = agent,
        .socket = watch_start(agent->setup.services->loop, fd, read_messages, connection),
        .peer = peer,
        .rank = -1,
        .wanted = -1,
        .next = links->connections,
        .place = &links->connections};
    if (connection->next)
        connection->next->place = &connection->next;
    links->connections = connection;
}

int links_open(struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    struct links *links = attempt->links = allocate(1, sizeof *links);
    uint64_t unique = (uint64_t)clock_now_ns();
    if (getrandom(&unique, sizeof unique, GRND_NONBLOCK) < 0)
        unique ^= (uint64_t)getpid() << 40;
    snprintf(links->name, sizeof links->name, "accel-%016" PRIx64, unique);
    links->arena_fd = -1;
    links->board_fd = board_create(attempt->start.workers);
    attempt->board =
        links->board_fd < 0 ? NULL : board_map(links->board_fd, attempt->start.workers);
    int fd = attempt->board ? link_listen(links->name) : -1;
    if (fd >= 0)
        links->listener = watch_start(agent->setup.services->loop, fd, on_connection, agent);
    return fd < 0 ? -1 : 0;
}

const char *links_name(const struct attempt *attempt) {
    return attempt->links->name;
}

void links_catch_up(struct attempt *attempt, int rank) {
    if (attempt_worker(attempt, rank)->link)
        read_messages(attempt_worker(attempt, rank)->link);
}

void links_send(const struct attempt *attempt, int rank, struct link_header header,
                const char *text, size_t size) {
    const struct connection *link = attempt_worker(attempt, rank)->link;
    if (link)
        link_send(link->socket->fd, header, text, size, NULL);
}

void links_close(struct attempt *attempt) {
    struct links *links = attempt->links;
    watch_close(&links->listener);
    errand_abandon(links->visit);
    for (int rank = attempt->first; rank < attempt->end; rank++)
        links_catch_up(attempt, rank);
    for (struct connection *next = links->connections; next;) {
        struct connection *connection = next;
        next = connection->next;
        drop(connection);
    }
    close_fd(&links->board_fd);
    close_fd(&links->arena_fd);
    buffer_free(&links->bootstrap.id);
    free(links);
    attempt->links = NULL;
}
