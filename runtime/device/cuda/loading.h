/* Tables of functions from libraries that are loaded on demand, typed by those libraries' headers.
 * A name goes through the header's macros first, which is what adds the `_v2` to some. */
#pragma once

#include <dlfcn.h>
#include <stddef.h>

#include "config/base/fault.h"

#define QUOTED(name) #name
#define DECLARE_CALL(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
#define NAME_CALL(name) QUOTED(name),

/* `table` is a struct of function pointers in the order of `names`, which ends with NULL. */
static inline int find_calls(void *handle, const char *library, const char *const *names,
                             void *table, struct fault *fault) {
    for (size_t i = 0; names[i]; i++)
        if (!(((void **)table)[i] = dlsym(handle, names[i])))
            return fail(fault, "%s is too old to have %s", library, names[i]);
    return 0;
}

static inline int load_calls(const char *library, const char *const *names, void *table,
                             struct fault *fault) {
    void *handle = dlopen(library, RTLD_NOW);
    return handle ? find_calls(handle, library, names, table, fault) : fail(fault, "%s", dlerror());
}
