#include "runtime/store/latest.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "runtime/protocol/run_folder.h"

int latest_point_at(const char *checkpoints, const char *name, struct path *moved,
                    struct fault *fault) {
    struct path latest = path_join(checkpoints, "latest");
    struct path next = path_join(checkpoints, ".accel-latest");
    struct stat status;
    /* A copy that followed links has made it a folder. */
    if (lstat(latest.text, &status) < 0 || S_ISLNK(status.st_mode) ||
        move_aside(latest.text, "old", moved) < 0)
        *moved->text = '\0';
    unlink(next.text);
    if (symlink(name, next.text) == 0 && rename(next.text, latest.text) == 0)
        return 0;
    fault_set(fault, "cannot point %s at %s: %s; resuming does not need it", latest.text, name,
              strerror(errno));
    unlink(next.text);
    return -1;
}
