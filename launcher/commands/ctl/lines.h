/* Reads one of a run folder's records line by line, while a job may be appending to it. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdio.h>

struct lines {
    FILE *file;
    char *text;
    size_t room;
    json_t *object;
    int error; /* an errno, if the file could not be opened or read to its end */
};

/* A file that cannot be opened has no lines. */
struct lines lines_of(const char *folder, const char *name);
/* Frees all at the end. A last line without its newline is still being written. */
bool lines_next(struct lines *lines);
/* Likewise, but passes over lines that are not JSON. The result is valid until the next call. */
json_t *lines_next_object(struct lines *lines);
