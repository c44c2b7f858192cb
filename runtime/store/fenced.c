#include "runtime/store/fenced.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "runtime/protocol/run_folder.h"

int fenced_take(const char *workspace, const char *path, struct path *taken) {
    *taken = path_join(workspace, path_last_part(path));
    return strcmp(path, taken->text) == 0 ? 0 : rename(path, taken->text);
}

int fenced_rename(const char *workspace, const char *from, const char *to) {
    struct path taken;
    if (fenced_take(workspace, from, &taken) < 0)
        return -1;
    if (rename(taken.text, to) == 0)
        return 0;
    int cause = errno;
    if (strcmp(from, taken.text) != 0)
        rename(taken.text, from);
    errno = cause;
    return -1;
}

int fenced_move_aside(const char *workspace, const char *path, const char *label,
                      struct path *moved) {
    *moved = aside_name(path, label);
    return fenced_rename(workspace, path, moved->text);
}
