#include "runtime/store/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "config/base/files.h"
#include "runtime/store/checksum.h"

/* Small enough to be hashed and then written while still in the cache. */
enum { CHUNK_BYTES = 512 * 1024, WRITE_BEHIND_BYTES = 64 * 1024 * 1024 };

struct output {
    XXH3_state_t checksum;
    int fd;
    uint64_t bytes, flushing_from;
    _Atomic uint64_t *progress;
};

/* Keeps the unwritten backlog short, so that the last fsync is no long silence that looks like a
 * hang. A write error reported here is not reported again by fsync, so it counts. */
static int write_behind(struct output *output) {
    if (output->bytes - output->flushing_from < WRITE_BEHIND_BYTES)
        return 0;
    output->flushing_from = output->bytes;
    int result =
        sync_file_range(output->fd, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE);
    return result < 0 && (errno == EIO || errno == ENOSPC || errno == EDQUOT) ? -1 : 0;
}

static int put(struct output *output, const char *data, uint64_t size) {
    for (uint64_t done = 0; done < size; done += CHUNK_BYTES) {
        size_t bytes = min_u64(CHUNK_BYTES, size - done);
        XXH3_64bits_update(&output->checksum, data + done, bytes);
        output->bytes += bytes;
        if (file_write_all(output->fd, data + done, bytes) < 0 || write_behind(output) < 0)
            return -1;
        atomic_fetch_add_explicit(output->progress, 1, memory_order_relaxed);
    }
    return 0;
}

static int write_file(struct output *output, const char *path, const struct buffer *head,
                      const struct buffer *tensors, struct fault *fault) {
    XXH3_INITSTATE(&output->checksum);
    XXH3_64bits_reset(&output->checksum);
    output->fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    int result = output->fd < 0 ? -1 : put(output, head->data, head->size);
    const struct stored_tensor *list = (const struct stored_tensor *)tensors->data;
    for (size_t i = 0; result == 0 && i < tensors->size / sizeof *list; i++)
        result = put(output, list[i].data, list[i].bytes);
    if (result == 0)
        result = fsync(output->fd);
    if (result == 0)
        result = close(output->fd);
    else
        close_fd(&output->fd);
    return result < 0 ? fail(fault, "cannot write %s: %s", path, strerror(errno)) : 0;
}

int write_snapshot(struct snapshot *snapshot, const char *folder, _Atomic uint64_t *progress,
                   struct fault *fault) {
    struct buffer head = {0};
    int result = 0;
    for (size_t file = 0; result == 0 && file < FILE_COUNT; file++) {
        struct buffer *tensors = &snapshot->tensors[file];
        if (tensors->size == 0)
            continue;
        struct output output = {.progress = progress};
        result = safetensors_header((struct stored_tensor *)tensors->data,
                                    tensors->size / sizeof(struct stored_tensor), &head, fault);
        if (result == 0)
            result = write_file(&output, path_join(folder, tensor_file_names[file]).text, &head,
                                tensors, fault);
        if (result == 0) {
            snapshot->manifest.files[file].bytes = output.bytes;
            snapshot->manifest.files[file].checksum = XXH3_64bits_digest(&output.checksum);
        }
        buffer_truncate(&head, 0);
    }
    if (result == 0)
        result = manifest_encode(&snapshot->manifest, &head, fault);
    if (result == 0)
        result =
            write_file(&(struct output){.progress = progress},
                       path_join(folder, MANIFEST_NAME).text, &head, &(struct buffer){0}, fault);
    buffer_free(&head);
    return result;
}
