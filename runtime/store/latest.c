#include "runtime/store/latest.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/protocol/run_folder.h"

struct path latest_path(const char *checkpoints) {
    return path_join(checkpoints, "latest");
}

/* A copy that followed links has made it a folder. */
bool latest_is_in_the_way(const char *latest) {
    struct stat status;
    return lstat(latest, &status) == 0 && !S_ISLNK(status.st_mode);
}

int latest_replace(const char *latest, const char *workspace, const char *name,
                   struct fault *fault) {
    struct path next = path_join(workspace, ".accel-latest");
    unlink(next.text);
    if (symlink(name, next.text) == 0 && rename(next.text, latest) == 0)
        return 0;
    fault_set(fault, "cannot point %s at %s: %s; resuming does not need it", latest, name,
              strerror(errno));
    unlink(next.text);
    return -1;
}

int latest_point_at(const char *checkpoints, const char *name, struct path *moved,
                    struct fault *fault) {
    struct path latest = latest_path(checkpoints);
    if (!latest_is_in_the_way(latest.text) || move_aside(latest.text, "old", moved) < 0)
        *moved->text = '\0';
    return latest_replace(latest.text, checkpoints, name, fault);
}
