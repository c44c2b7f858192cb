/* A worker's side of the job: who it is, its status page, and its line to the launcher. Without a
 * launcher the worker does that part itself, and is the whole job. */
#pragma once

#include "config/settings.h"
#include "runtime/protocol/board.h"
#include "runtime/protocol/members.h"
#include "runtime/protocol/run_folder.h"

struct link {
    int fd; /* -1 without a launcher */
    int rank;
    int workers;
    int first_local, local_workers; /* the ranks that share this launcher and its memory */
    uint64_t attempt;               /* from 0 */
    uint64_t term;                  /* the coordinator's, or 0; see runtime/store/term.h */
    int64_t saved_step;             /* as in the welcome */
    int warning_signal;
    int cores;
    struct run_folder folder;
    struct board *board;
    struct status_page *page;
    struct members members; /* of the group that this worker is in */
    int arena_fd;           /* that group's, on this machine */
    char *briefing;         /* NULL unless this worker replaces a lost one */
    int64_t phase_since_ns;
};

/* Adds the job's settings. Call link_close even if it fails. */
int link_open(struct link *link, struct settings *settings, struct fault *fault);
void link_close(struct link *link);

/* Any thread may call these three. `text` may be NULL. */
void link_report(const struct link *link, enum link_kind kind, int code, uint64_t number,
                 const char *text);
void link_say(const struct link *link, const char *format, ...) PRINTF_LIKE(2, 3);
void link_warn(const struct link *link, enum warning_topic topic, const char *format, ...)
    PRINTF_LIKE(3, 4);

/* Waits for the launcher's next command; LINK_RELEASE if it has gone. */
enum link_kind link_await_command(const struct link *link);

/* Moves on to the newest group. A replacement waits here until it is a member. */
int link_enter_group(struct link *link, struct fault *fault);
/* Waits until there is a newer group. The launcher makes one with the replacements that are ready,
 * once all members wait here. */
int link_await_group(struct link *link, struct fault *fault);

/* Through the launchers, since the members have no network yet: leaves `*able` set only if it was
 * on all of them, and then gives them the first one's `id`. */
int link_bootstrap(const struct link *link, bool *able, void *id, size_t size, struct fault *fault);

/* A network's error usually means that a peer has died. Gives the launcher 5 s to confirm it. */
bool link_await_interruption(const struct link *link);

/* Returns the phase that it leaves. */
enum phase link_enter(struct link *link, enum phase phase);

/* Any thread may call this. */
static inline void link_progress(const struct link *link) {
    atomic_fetch_add_explicit(&link->page->progress, 1, memory_order_relaxed);
}

/* Counts one more wait for the peers, and returns the phase to enter again after it. */
static inline enum phase link_begin_wait(struct link *link) {
    page_add(link->page->collectives, 1);
    link_progress(link);
    return link_enter(link, PHASE_WAITING);
}

/* Only node 0 holds the run folder's lock. */
static inline bool link_is_on_first_node(const struct link *link) {
    return link->first_local == 0;
}

static inline bool link_aborted(const struct link *link) {
    return atomic_load(&link->board->aborted) != 0;
}

static inline bool link_is_outdated(const struct link *link) {
    return atomic_load(&link->board->group) != link->members.group;
}

/* Whether every wait for the group's members is to end. */
static inline bool link_interrupted(const struct link *link) {
    return link_aborted(link) || link_is_outdated(link);
}

/* Likewise, but the attempt goes on. */
static inline bool link_regroups(const struct link *link) {
    return link_is_outdated(link) && !link_aborted(link);
}
