#include "runtime/store/evidence.h"

#include <fcntl.h>
#include <jansson.h>
#include <stdio.h>
#include <unistd.h>

#include "config/base/files.h"

#define DIFFERENCE_FILE "difference.json"
#define DOUBT_FILE "doubt.json"
#define CHANGE_FILE "changed.json"

static json_t *load(int folder, const char *name) {
    int fd = openat(folder, name, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    json_t *root = fd < 0 ? NULL : json_loadfd(fd, 0, NULL);
    close_fd(&fd);
    return root;
}

/* Takes `root` over. */
static void store(int folder, const char *name, json_t *root) {
    int fd = openat(folder, name, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    if (fd >= 0 && json_dumpfd(root, fd, 0) == 0)
        fsync(fd);
    close_fd(&fd);
    json_decref(root);
}

struct difference difference_read(int folder) {
    json_t *root = load(folder, DIFFERENCE_FILE);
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

void difference_write(int folder, const struct difference *difference) {
    store(folder, DIFFERENCE_FILE,
          json_pack("{sI si si ss}", "step", (json_int_t)difference->step, "rank", difference->rank,
                    "times", difference->times, "tensor", difference->tensor));
}

void difference_forget(int folder) {
    unlinkat(folder, DIFFERENCE_FILE, 0);
}

/* Negative if the file names none. */
static json_int_t load_step(int folder, const char *name) {
    json_t *root = load(folder, name);
    json_int_t step = -1;
    json_unpack(root, "{sI}", "after_step", &step);
    json_decref(root);
    return step;
}

static void store_step(int folder, const char *name, uint64_t step) {
    store(folder, name, json_pack("{sI}", "after_step", (json_int_t)step));
}

uint64_t doubt_read(int folder) {
    json_int_t step = load_step(folder, DOUBT_FILE);
    return step < 0 ? NO_DOUBT : (uint64_t)step;
}

void doubt_write(int folder, uint64_t last_sound_step) {
    store_step(folder, DOUBT_FILE, last_sound_step);
}

void doubt_forget(int folder) {
    unlinkat(folder, DOUBT_FILE, 0);
}

void change_write(int folder, uint64_t step) {
    store_step(folder, CHANGE_FILE, step);
}

bool change_follows(int folder, uint64_t step) {
    return load_step(folder, CHANGE_FILE) >= (json_int_t)step;
}

void change_forget(int folder) {
    unlinkat(folder, CHANGE_FILE, 0);
}
