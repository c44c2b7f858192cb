/* Renames that go by way of a workspace, so that they fail once it has been removed. In a term the
 * workspace is the term's folder (see fence.h). Otherwise it is the folder in which the names lie,
 * and each of these is one plain rename or none. Each returns 0, or -1 with errno set. */
#pragma once

#include "config/base/files.h"

/* Moves `path` into the workspace under the name that it has, unless it is there. */
int fenced_take(const char *workspace, const char *path, struct path *taken);
/* If the caller dies half way, or its term ends, `from` is later given back its name. */
int fenced_rename(const char *workspace, const char *from, const char *to);
/* Renames `path` to the first free "PATH.LABEL-N". */
int fenced_move_aside(const char *workspace, const char *path, const char *label,
                      struct path *moved);
