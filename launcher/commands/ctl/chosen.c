#include "launcher/commands/ctl/chosen.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "config/base/names.h"
#include "config/base/words.h"
#include "launcher/base/support.h"

enum { MOST_STEPS_LISTED = 40 };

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

static int is_rewound(const struct dirent *entry) {
    return starts_with(entry->d_name, REWOUND_PREFIX);
}

/* After a rewind that went too far, this is the way back. */
static void mention_rewound(const char *folder, const char *name, struct fault *fault) {
    struct names names = names_read(folder, is_rewound, versionsort);
    for (int i = 0; i < names.count; i++) {
        struct path aside = path_join(folder, names.list[i]->d_name);
        if (access(path_join(path_join(aside.text, CHECKPOINTS_FOLDER).text, name).text, F_OK) == 0)
            fault_set(fault, "%s; accel-ctl fork can take it from %s", fault->text, aside.text);
    }
    names_free(names);
}

int chosen_open(struct checkpoint *checkpoint, const char *folder, uint64_t step,
                struct fault *fault) {
    struct path checkpoints = path_join(folder, CHECKPOINTS_FOLDER);
    struct step_name name = step_name(step);
    struct path path = path_join(checkpoints.text, name.text);
    if (access(path.text, F_OK) < 0) {
        struct listing listing;
        if (listing_read(&listing, checkpoints.text, fault) == 0)
            fail_with_steps(folder, step, &listing, fault);
        listing_free(&listing);
        mention_rewound(folder, name.text, fault);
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
