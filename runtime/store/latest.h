/* The link checkpoints/latest. It is for people and other programs, and no resume depends on it. */
#pragma once

#include "config/base/fault.h"
#include "config/base/files.h"

/* Points it at the checkpoint `name`, atomically. If something that is no link had its name,
 * `moved` says where that is now; otherwise it is empty. */
int latest_point_at(const char *checkpoints, const char *name, struct path *moved,
                    struct fault *fault);

/* The steps of that, for a caller whose renames must go through a workspace. */
struct path latest_path(const char *checkpoints);
bool latest_is_in_the_way(const char *latest);
int latest_replace(const char *latest, const char *workspace, const char *name,
                   struct fault *fault);
