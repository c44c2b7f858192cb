#include "runtime/store/difference.h"

#include <fcntl.h>
#include <jansson.h>
#include <stdio.h>
#include <unistd.h>

#define DIFFERENCE_FILE "difference.json"

struct difference difference_read(const struct run_folder *folder) {
    int fd = openat(folder->fd, DIFFERENCE_FILE, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    json_t *root = fd < 0 ? NULL : json_loadfd(fd, 0, NULL);
    close_fd(&fd);
    struct difference difference = {0};
    json_int_t step = 0;
    const char *tensor = "";
    if (json_unpack(root, "{sI si si ss}", "step", &step, "rank", &difference.rank, "times",
                    &difference.times, "tensor", &tensor) < 0)
        difference.times = 0;
    difference.step = (uint64_t)step;
    snprintf(difference.tensor, sizeof difference.tensor, "%s", tensor);
    json_decref(root);
    return difference;
}

void difference_write(const struct run_folder *folder, const struct difference *difference) {
    json_t *root =
        json_pack("{sI si si ss}", "step", (json_int_t)difference->step, "rank", difference->rank,
                  "times", difference->times, "tensor", difference->tensor);
    int fd = openat(folder->fd, DIFFERENCE_FILE, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (fd >= 0)
        json_dumpfd(root, fd, 0);
    close_fd(&fd);
    json_decref(root);
}

void difference_forget(const struct run_folder *folder) {
    unlinkat(folder->fd, DIFFERENCE_FILE, 0);
}
