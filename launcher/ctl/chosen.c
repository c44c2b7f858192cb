#include "launcher/ctl/chosen.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "launcher/support.h"

enum { CHUNK_BYTES = 1 << 20, MOST_STEPS_LISTED = 40 };

static int fail_with_steps(const char *folder, uint64_t step, const struct listing *listing,
                           struct fault *fault) {
    struct buffer steps = {0};
    size_t count = 0;
    for (size_t i = 0; i < listing->count; i++)
        if (listing->entries[i].state == ENTRY_READABLE && ++count <= MOST_STEPS_LISTED)
            buffer_printf(&steps, "%s%" PRIu64, count > 1 ? ", " : "", listing->entries[i].step);
    if (count > MOST_STEPS_LISTED)
        buffer_printf(&steps, " and %zu more", count - MOST_STEPS_LISTED);
    fault_set(fault, "%.300s has no checkpoint of step %" PRIu64 "; it has %s%s", folder, step,
              count == 0   ? "none at all"
              : count == 1 ? "step "
                           : "steps ",
              buffer_text(&steps));
    buffer_free(&steps);
    return -1;
}

int chosen_open(struct checkpoint *checkpoint, const char *folder, uint64_t step,
                struct fault *fault) {
    struct path checkpoints = path_join(folder, CHECKPOINTS_FOLDER);
    char name[32];
    snprintf(name, sizeof name, "step-%" PRIu64, step);
    struct path path = path_join(checkpoints.text, name);
    if (access(path.text, F_OK) < 0) {
        struct listing listing;
        if (listing_read(&listing, checkpoints.text, fault) == 0)
            fail_with_steps(folder, step, &listing, fault);
        listing_free(&listing);
        return -1;
    }
    if (checkpoint_open(checkpoint, path.text, fault) < 0)
        return fail(fault, "%s cannot be used: %s", path.text, fault->text);
    if (checkpoint->manifest.cursor.step == step && checkpoint->manifest.kind != KIND_NAMED)
        return 0;
    fault_set(fault, "%s has been renamed: it holds a %s checkpoint of step %" PRIu64, path.text,
              checkpoint_kind_names[checkpoint->manifest.kind], checkpoint->manifest.cursor.step);
    checkpoint_close(checkpoint);
    return -1;
}

bool metrics_reach(int fd, const struct manifest *manifest) {
    char last = 0;
    return manifest->metrics_length == 0 ||
           (file_read_at(fd, &last, 1, manifest->metrics_length - 1) == 0 && last == '\n');
}

int write_copy(const char *path, int fd, uint64_t bytes, const struct buffer *tail,
               struct fault *fault) {
    char *chunk = allocate(CHUNK_BYTES, 1);
    int copy = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    bool can_read = true, can_write = copy >= 0;
    for (uint64_t done = 0; can_read && can_write && done < bytes; done += CHUNK_BYTES) {
        size_t size = min_u64(CHUNK_BYTES, bytes - done);
        can_read = file_read_at(fd, chunk, size, done) == 0;
        can_write = !can_read || file_write_all(copy, chunk, size) == 0;
    }
    int result = 0;
    if (!can_read)
        result = fail(fault, "cannot read the original of %s: %s", path, strerror(errno));
    else if (!can_write || (tail && file_write_all(copy, tail->data, tail->size) < 0) ||
             fsync(copy) < 0)
        result = fail(fault, "cannot write %s: %s", path, strerror(errno));
    close_fd(&copy);
    free(chunk);
    return result;
}
