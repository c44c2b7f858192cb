#include "runtime/store/reader.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "runtime/store/checksum.h"

/* Small enough to be hashed while it is still in the cache. A GPU wants fewer copies. */
enum { CHUNK_BYTES = 256 * 1024, GPU_CHUNK_BYTES = 8 * 1024 * 1024 };

static int cannot(const char *verb, const char *name, struct fault *fault) {
    int result = error_shows_damage(errno) ? CHECKPOINT_DAMAGED : CHECKPOINT_UNREADABLE;
    fault_set(fault, "cannot %s %s: %s", verb, name, strerror(errno));
    return result;
}

/* Non-blocking, so that a named pipe in the file's place cannot hold us up. */
static int open_file(const struct checkpoint *checkpoint, const char *name) {
    return open(path_join(checkpoint->path.text, name).text, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
}

static int open_whole(const struct checkpoint *checkpoint, const char *name, uint64_t bytes,
                      int *fd, struct fault *fault) {
    struct stat status;
    *fd = open_file(checkpoint, name);
    if (*fd < 0 || fstat(*fd, &status) < 0)
        return cannot("open", name, fault);
    if ((uint64_t)status.st_size != bytes)
        return fail(fault, "%s has %" PRIu64 " bytes where %" PRIu64 " were written", name,
                    (uint64_t)status.st_size, bytes);
    return 0;
}

/* Hashes a stretch of a file, and leaves it at `place` if that has any data. */
static int read_stretch(int fd, const struct stored_tensor *stretch, struct place place,
                        struct status_page *page, uint64_t *checksum, struct fault *fault) {
    bool is_direct = place.data && !place.copy;
    uint64_t most = min_u64(place.copy ? GPU_CHUNK_BYTES : CHUNK_BYTES, stretch->bytes);
    char *room = is_direct ? NULL : malloc(most + 1);
    int result = is_direct || room ? 0 : cannot("read", stretch->file, fault);
    XXH3_state_t state;
    XXH3_INITSTATE(&state);
    XXH3_64bits_reset(&state);
    for (uint64_t at = 0; result == 0 && at < stretch->bytes; at += most) {
        size_t bytes = min_u64(most, stretch->bytes - at);
        char *chunk = is_direct ? (char *)place.data + at : room;
        if (file_read_at(fd, chunk, bytes, stretch->offset + at) < 0) {
            result = cannot("read", stretch->file, fault);
            break;
        }
        XXH3_64bits_update(&state, chunk, bytes);
        if (place.copy &&
            place.copy(place.device, (char *)place.data + at, chunk, bytes, fault) < 0)
            result = CHECKPOINT_UNREADABLE;
        if (page)
            page_count_disk_bytes(page, bytes);
    }
    free(room);
    *checksum = XXH3_64bits_digest(&state);
    return result;
}

static int add_part(struct checkpoint *checkpoint, const char *name, const json_t *packed,
                    struct fault *fault) {
    struct file_record record;
    file_record_unpack(packed, &record);
    checkpoint->has_pieces &= record.pieces != NULL;
    int fd = -1, result = open_whole(checkpoint, name, record.bytes, &fd, fault);
    if (result == 0 &&
        catalog_add(checkpoint->catalogs[part_kind_of(name)], name, fd, &record, fault) < 0) {
        result =
            errno == 0 || error_shows_damage(errno) ? CHECKPOINT_DAMAGED : CHECKPOINT_UNREADABLE;
        fault_set(fault, "%s: %s", name, fault->text);
    }
    close_fd(&fd);
    return result;
}

int checkpoint_open(struct checkpoint *checkpoint, const char *path, struct fault *fault) {
    *checkpoint = (struct checkpoint){.catalogs = {json_object(), json_object(), json_object()},
                                      .has_pieces = true};
    snprintf(checkpoint->path.text, sizeof checkpoint->path.text, "%s", path);
    enum entry_state state = entry_read_manifest(path, &checkpoint->manifest, fault);
    int result = state == ENTRY_READABLE     ? 0
                 : state == ENTRY_UNREADABLE ? CHECKPOINT_UNREADABLE
                                             : CHECKPOINT_DAMAGED;
    const char *name = NULL;
    json_t *packed = NULL;
    json_object_foreach (checkpoint->manifest.files, name, packed) {
        if (result == 0 && part_kind_of(name) < PART_KINDS)
            result = add_part(checkpoint, name, packed, fault);
    }
    if (result < 0)
        checkpoint_close(checkpoint);
    return result;
}

void checkpoint_close(struct checkpoint *checkpoint) {
    manifest_free(&checkpoint->manifest);
    for (size_t kind = 0; kind < PART_KINDS; kind++) {
        json_decref(checkpoint->catalogs[kind]);
        checkpoint->catalogs[kind] = NULL;
    }
}

static int verify_file(const struct checkpoint *checkpoint, const char *name, const json_t *packed,
                       struct status_page *page, struct fault *fault) {
    struct file_record record;
    file_record_unpack(packed, &record);
    uint64_t checksum = 0;
    int fd = -1, result = open_whole(checkpoint, name, record.bytes, &fd, fault);
    if (result == 0)
        result = read_stretch(fd, &(struct stored_tensor){.file = name, .bytes = record.bytes},
                              (struct place){0}, page, &checksum, fault);
    close_fd(&fd);
    return result == 0 && checksum != record.checksum
               ? fail(fault, "%s does not match its checksum", name)
               : result;
}

int checkpoint_verify(const struct checkpoint *checkpoint, bool with_texts,
                      struct status_page *page, struct fault *fault) {
    int result = 0;
    const char *name = NULL;
    json_t *packed = NULL;
    if (page)
        page_begin_disk_work(page, DISK_LOADING, files_bytes(checkpoint->manifest.files));
    json_object_foreach (checkpoint->manifest.files, name, packed) {
        if (result == 0 && (with_texts || part_kind_of(name) < PART_KINDS))
            result = verify_file(checkpoint, name, packed, page, fault);
    }
    if (page)
        page_set(page->disk_work, DISK_IDLE);
    return result;
}

int checkpoint_open_verified(struct checkpoint *checkpoint, const char *path,
                             struct status_page *page, struct fault *fault) {
    int result = checkpoint_open(checkpoint, path, fault);
    if (result == 0 && (result = checkpoint_verify(checkpoint, true, page, fault)) < 0)
        checkpoint_close(checkpoint);
    return result;
}

/* Whoever opened the checkpoint has found the file whole. So if it cannot be read now, perhaps on
 * another machine, that is no proof of damage. */
int checkpoint_read(const struct checkpoint *checkpoint, const struct stored_tensor *tensor,
                    struct place place, struct status_page *page, struct fault *fault) {
    uint64_t checksum = 0;
    int fd = open_file(checkpoint, tensor->file);
    int result = fd < 0 ? cannot("open", tensor->file, fault)
                        : read_stretch(fd, tensor, place, page, &checksum, fault);
    close_fd(&fd);
    if (result < 0)
        return CHECKPOINT_UNREADABLE;
    return tensor->has_checksum && checksum != tensor->checksum
               ? fail(fault, "%s does not match its checksum", tensor->file)
               : 0;
}
