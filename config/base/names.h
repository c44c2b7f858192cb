/* The names in a folder, read all at once, so that the folder may change while they are used. */
#pragma once

#include <dirent.h>
#include <stdlib.h>
#include <string.h>

struct names {
    struct dirent **list;
    int count; /* -1, with errno set, if the folder could not be read */
};

/* The filter that takes everything but "." and "..". */
static inline int any_name(const struct dirent *entry) {
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

/* `is_wanted` and `order` are as for scandir, and either may be NULL. */
static inline struct names names_read(const char *folder, int (*is_wanted)(const struct dirent *),
                                      int (*order)(const struct dirent **,
                                                   const struct dirent **)) {
    struct names names = {0};
    names.count = scandir(folder, &names.list, is_wanted, order);
    return names;
}

/* Accepts the result of a reading that has failed. */
static inline void names_free(struct names names) {
    for (int i = 0; i < names.count; i++)
        free(names.list[i]);
    free((void *)names.list);
}
