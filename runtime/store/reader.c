#include "runtime/store/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "runtime/store/checksum.h"

enum { CHUNK_BYTES = 256 * 1024 };

static int read_chunks(const struct checkpoint *checkpoint, enum tensor_file file, char *data,
                       uint64_t size, uint64_t offset) {
    for (uint64_t done = 0; done < size; done += CHUNK_BYTES) {
        if (file_read_at(checkpoint->fds[file], data + done, min_u64(CHUNK_BYTES, size - done),
                         offset + done) < 0)
            return -1;
        atomic_fetch_add_explicit(checkpoint->progress, 1, memory_order_relaxed);
    }
    return 0;
}

static int checksum_file(const struct checkpoint *checkpoint, enum tensor_file file, uint64_t size,
                         uint64_t *checksum) {
    char *chunk = malloc(CHUNK_BYTES);
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_64bits_reset(&state);
    int result = chunk ? 0 : -1;
    for (uint64_t offset = 0; result == 0 && offset < size; offset += CHUNK_BYTES) {
        size_t bytes = min_u64(CHUNK_BYTES, size - offset);
        result = read_chunks(checkpoint, file, chunk, bytes, offset);
        if (result == 0)
            XXH3_64bits_update(&state, chunk, bytes);
    }
    free(chunk);
    *checksum = XXH3_64bits_digest(&state);
    return result;
}

static int cannot(const char *verb, const char *name, struct fault *fault) {
    int result = error_shows_damage(errno) ? CHECKPOINT_DAMAGED : CHECKPOINT_UNREADABLE;
    fault_set(fault, "cannot %s %s: %s", verb, name, strerror(errno));
    return result;
}

static int open_file(struct checkpoint *checkpoint, enum tensor_file file, struct fault *fault) {
    const char *name = tensor_file_names[file];
    uint64_t size = checkpoint->manifest.files[file].bytes, checksum = 0;
    int fd = open(path_join(checkpoint->path.text, name).text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    checkpoint->fds[file] = fd;
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return cannot("open", name, fault);
    if ((uint64_t)status.st_size != size)
        return fail(fault, "%s has %" PRIu64 " bytes where %" PRIu64 " were written", name,
                    (uint64_t)status.st_size, size);
    if (checksum_file(checkpoint, file, size, &checksum) < 0)
        return cannot("read", name, fault);
    if (checksum != checkpoint->manifest.files[file].checksum)
        return fail(fault, "%s does not match its checksum", name);
    if (catalog_read(&checkpoint->catalogs[file], fd, size, fault) < 0)
        return fail(fault, "%s: %s", name, fault->text);
    return 0;
}

int checkpoint_open(struct checkpoint *checkpoint, const char *path, _Atomic uint64_t *progress,
                    struct fault *fault) {
    *checkpoint = (struct checkpoint){.fds = {-1, -1, -1}, .progress = progress};
    snprintf(checkpoint->path.text, sizeof checkpoint->path.text, "%s", path);
    enum entry_state state = entry_read_manifest(path, &checkpoint->manifest, fault);
    int result = state == ENTRY_READABLE     ? 0
                 : state == ENTRY_UNREADABLE ? CHECKPOINT_UNREADABLE
                                             : CHECKPOINT_DAMAGED;
    for (enum tensor_file file = 0; result == 0 && file < FILE_COUNT; file++)
        if (checkpoint->manifest.files[file].bytes > 0)
            result = open_file(checkpoint, file, fault);
    if (result < 0)
        checkpoint_close(checkpoint);
    return result;
}

void checkpoint_close(struct checkpoint *checkpoint) {
    manifest_free(&checkpoint->manifest);
    for (size_t file = 0; file < FILE_COUNT; file++) {
        close_fd(&checkpoint->fds[file]);
        catalog_free(&checkpoint->catalogs[file]);
    }
}

int checkpoint_read(const struct checkpoint *checkpoint, enum tensor_file file,
                    const struct stored_tensor *tensor, void *data, struct fault *fault) {
    if (read_chunks(checkpoint, file, data, tensor->bytes, tensor->offset) < 0)
        return fail(fault, "cannot read %s/%s: %s", checkpoint->path.text, tensor_file_names[file],
                    strerror(errno));
    return 0;
}
