/* A command that is put together word by word. It refers to the words, and copies none. */
#pragma once

#include "config/settings.h"
#include "launcher/base/support.h"

/* A zeroed struct is empty. */
struct command_line {
    const char **words; /* a NULL follows them */
    int count;
};

static inline void command_line_add(struct command_line *line, const char *const *list) {
    for (; *list; list++) {
        line->words = (const char **)must_have(
            reallocarray((void *)line->words, (size_t)line->count + 2, sizeof(char *)));
        line->words[line->count++] = *list;
        line->words[line->count] = NULL;
    }
}

#define add_words(line, ...) command_line_add(line, (const char *const[]){__VA_ARGS__, NULL})

/* For a run that is only a test, which must not page anybody, upload its checkpoint, requeue the
 * job that it is in, or restart. */
static inline void command_line_make_harmless(struct command_line *line,
                                              const struct settings *settings) {
    if (settings_have_hooks(settings))
        add_words(line, "--set=hooks.on_failure=true", "--set=hooks.on_checkpoint=true",
                  "--set=hooks.on_end=true");
    add_words(line, "--set=slurm.requeue=off", "--max-restarts=0");
}
