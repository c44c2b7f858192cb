#include "launcher/commands/launch/lookout.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "launcher/coordinator/lease_file.h"
#include "launcher/protocol/joining.h"

/* It is its own errand, and frees itself if it is closed while that is under way. */
struct lookout {
    struct errand errand;
    struct services *services;
    const struct plan *plan;
    struct lookout_calls calls;
    uint64_t job;
    bool is_busy, owes_reading, holds_folder;
    struct path wanted;

    /* The errand's, while it is busy: */
    struct path name, held_name;
    int member_fd;
    struct run_folder folder;
    struct lease lease;
    bool is_readable;
    struct endpoint address;
    struct claim claim;
};

static void free_lookout(struct lookout *lookout) {
    run_folder_close(&lookout->folder);
    close_fd(&lookout->member_fd);
    free(lookout);
}

struct lookout *lookout_open(struct services *services, const struct plan *plan,
                             struct lookout_calls calls) {
    struct lookout *lookout = allocate(1, sizeof *lookout);
    lookout->services = services;
    lookout->plan = plan;
    lookout->calls = calls;
    lookout->job = join_identity(plan);
    lookout->folder = NO_RUN_FOLDER;
    lookout->member_fd = -1;
    return lookout;
}

void lookout_close(struct lookout *lookout) {
    if (lookout && lookout->is_busy)
        errand_abandon(&lookout->errand);
    else if (lookout)
        free_lookout(lookout);
}

static void run(struct lookout *lookout, void (*work)(struct errand *),
                void (*done)(struct errand *)) {
    lookout->is_busy = true;
    lookout->errand = (struct errand){.work = work, .done = done, .owner = lookout};
    errand_run(lookout->services->errands, &lookout->errand);
}

/* The descriptor keeps its number, since the loop may lend it meanwhile. */
static void hold_folder(struct lookout *lookout) {
    struct run_folder found = NO_RUN_FOLDER, *folder = &lookout->folder;
    struct fault ignored;
    if (!realpath(lookout->name.text, found.path.text) || run_folder_hold(&found, &ignored) < 0)
        return;
    lookout->held_name = lookout->name;
    folder->path = found.path;
    if (folder->fd < 0) {
        folder->fd = found.fd;
        return;
    }
    dup3(found.fd, folder->fd, O_CLOEXEC);
    run_folder_close(&found);
}

static void read_lease(struct errand *errand) {
    struct lookout *lookout = (struct lookout *)errand;
    const struct run_folder *folder = &lookout->folder;
    const struct lease *lease = &lookout->lease;
    if (strcmp(lookout->name.text, lookout->held_name.text) != 0)
        hold_folder(lookout);
    lookout->is_readable = folder->fd >= 0 && lease_read(folder->fd, &lookout->lease) == 0;
    if (lookout->is_readable && lease->job == lookout->job && lease->state != LEASE_ENDED &&
        lookout->member_fd < 0)
        lookout->member_fd = run_folder_enrol(folder);
}

static void on_read(struct errand *errand);

static void begin_reading(struct lookout *lookout) {
    lookout->owes_reading = false;
    lookout->name = lookout->wanted;
    run(lookout, read_lease, on_read);
}

static void on_read(struct errand *errand) {
    struct lookout *lookout = (struct lookout *)errand;
    if (!errand->owner) {
        free_lookout(lookout);
        return;
    }
    struct lease lease = lookout->lease;
    lookout->holds_folder = lookout->folder.fd >= 0;
    lookout->is_busy = false;
    if (lookout->is_readable)
        lookout->calls.on_lease(lookout->calls.context, &lease);
    if (lookout->owes_reading && !lookout->is_busy)
        begin_reading(lookout);
}

void lookout_read(struct lookout *lookout, const char *folder, bool must_be_new) {
    snprintf(lookout->wanted.text, sizeof lookout->wanted.text, "%s", folder);
    lookout->owes_reading |= must_be_new;
    if (!lookout->is_busy)
        begin_reading(lookout);
}

int lookout_lend_folder(const struct lookout *lookout) {
    return lookout && lookout->holds_folder ? fcntl(lookout->folder.fd, F_DUPFD_CLOEXEC, 0) : -1;
}

static void claim_lease(struct errand *errand) {
    struct lookout *lookout = (struct lookout *)errand;
    struct claim *claim = &lookout->claim;
    struct path now;
    *claim =
        (struct claim){.result = OFFICE_FAILED, .listener_fd = endpoint_listen(&lookout->address)};
    if (claim->listener_fd < 0) {
        lookout->address.port = 0;
        claim->listener_fd = endpoint_listen(&lookout->address);
    }
    if (claim->listener_fd < 0) {
        fault_set(&claim->fault, "cannot listen on any port: %s", strerror(errno));
    } else if (run_folder_locate(&lookout->folder, &now, &claim->fault) == 0) {
        bool has_moved = strcmp(now.text, lookout->folder.path.text) != 0;
        claim->result =
            office_claim(&claim->office, lookout->plan, has_moved ? now.text : lookout->name.text,
                         &lookout->lease, &lookout->address, &claim->fault);
    }
    if (claim->result < 0)
        close_fd(&claim->listener_fd);
}

static void on_claimed(struct errand *errand) {
    struct lookout *lookout = (struct lookout *)errand;
    lookout->is_busy = lookout->owes_reading = false;
    if (errand->owner) {
        lookout->calls.on_claim(lookout->calls.context, &lookout->claim);
        return;
    }
    office_release(lookout->claim.office, NULL);
    close_fd(&lookout->claim.listener_fd);
    free_lookout(lookout);
}

void lookout_claim(struct lookout *lookout, const struct lease *stale, struct endpoint address) {
    lookout->lease = *stale;
    lookout->address = address;
    run(lookout, claim_lease, on_claimed);
}
