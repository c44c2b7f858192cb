#include "runtime/store/writer.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/files.h"
#include "runtime/store/checksum.h"

/* Small enough to be hashed and then written while still in the cache. A GPU wants fewer copies. */
enum { CHUNK_BYTES = 512 * 1024, GPU_CHUNK_BYTES = 8 * 1024 * 1024 };
enum { WRITE_BEHIND_BYTES = 64 * 1024 * 1024 };

/* A part's bytes go to a file, or are compared with one. */
struct output {
    XXH3_state_t whole, piece;
    int (*take)(struct output *, const char *data, size_t size); /* -1 with errno set */
    int fd;
    uint64_t bytes, flushing_from;
    struct buffer pieces, from_gpu, from_file;
    struct status_page *page;
};

/* Keeps the unwritten backlog short, so that the last fsync is no long silence that looks like a
 * hang. A write error reported here is not reported again by fsync, so it counts. */
static int write_chunk(struct output *output, const char *data, size_t size) {
    if (file_write_all(output->fd, data, size) < 0)
        return -1;
    if (output->bytes - output->flushing_from < WRITE_BEHIND_BYTES)
        return 0;
    output->flushing_from = output->bytes;
    int result =
        sync_file_range(output->fd, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE);
    return result < 0 && (errno == EIO || errno == ENOSPC || errno == EDQUOT) ? -1 : 0;
}

static char *room_in(struct buffer *buffer, size_t size) {
    buffer_truncate(buffer, 0);
    return buffer_extend(buffer, size);
}

static int compare_chunk(struct output *output, const char *data, size_t size) {
    char *found = room_in(&output->from_file, size);
    return found && file_read_at(output->fd, found, size, output->bytes) == 0 &&
                   memcmp(found, data, size) == 0
               ? 0
               : -1;
}

/* The header, or one tensor. */
static int put_piece(struct output *output, struct place place, uint64_t size,
                     struct fault *fault) {
    uint64_t most = place.copy ? GPU_CHUNK_BYTES : CHUNK_BYTES;
    XXH3_64bits_reset(&output->piece);
    for (uint64_t done = 0; done < size; done += most) {
        size_t bytes = min_u64(most, size - done);
        const char *data = (const char *)place.data + done;
        char *copy = place.copy ? room_in(&output->from_gpu, bytes) : NULL;
        if (place.copy && !copy)
            return fail(fault, "out of memory");
        if (copy && place.copy(place.device, copy, data, bytes, fault) < 0)
            return -1;
        data = copy ? copy : data;
        XXH3_64bits_update(&output->whole, data, bytes);
        XXH3_64bits_update(&output->piece, data, bytes);
        if (output->take(output, data, bytes) < 0)
            return fail(fault, "%s", strerror(errno));
        output->bytes += bytes;
        page_count_disk_bytes(output->page, bytes);
    }
    buffer_printf(&output->pieces, "%016" PRIx64, (uint64_t)XXH3_64bits_digest(&output->piece));
    return 0;
}

/* Gives the part's record, or NULL. */
static json_t *put_part(struct output *output, struct part *part, struct fault *fault) {
    XXH3_INITSTATE(&output->whole);
    XXH3_INITSTATE(&output->piece);
    XXH3_64bits_reset(&output->whole);
    bool is_text = part_kind_of(part->name.text) == PART_TEXT;
    struct stored_tensor *tensors = part_tensors(part);
    struct buffer header = {0};
    int result = is_text ? 0 : safetensors_header(tensors, part_count(part), &header, fault);
    const struct buffer *first = is_text ? &part->text : &header;
    if (result == 0)
        result = put_piece(output, (struct place){.data = first->data}, first->size, fault);
    for (size_t i = 0; result == 0 && i < part_count(part); i++)
        result = put_piece(output, tensors[i].place, tensors[i].bytes, fault);
    json_t *record = result < 0 || output->pieces.failed
                         ? NULL
                         : file_record_pack((struct file_record){
                               .bytes = output->bytes,
                               .checksum = XXH3_64bits_digest(&output->whole),
                               .pieces = is_text ? NULL : output->pieces.data});
    if (result == 0 && !record)
        fault_set(fault, "out of memory");
    buffer_free(&header);
    buffer_free(&output->pieces);
    buffer_free(&output->from_gpu);
    buffer_free(&output->from_file);
    return record;
}

static int create(const char *path) {
    return open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
}

/* A network file system may report a failed write only when the file is closed. */
static int sync_and_close(int fd) {
    if (fsync(fd) == 0)
        return close(fd);
    close_fd(&fd);
    return -1;
}

int part_write(struct part *part, const char *folder, struct status_page *page, json_t *files,
               struct fault *fault) {
    struct path path = path_join(folder, part->name.text);
    struct output output = {.take = write_chunk, .fd = create(path.text), .page = page};
    if (output.fd < 0)
        return fail(fault, "cannot write %s: %s", path.text, strerror(errno));
    json_t *record = put_part(&output, part, fault);
    if (!record) {
        close_fd(&output.fd);
        return fail(fault, "cannot write %s: %s", path.text, fault->text);
    }
    if (sync_and_close(output.fd) < 0) {
        fault_set(fault, "cannot write %s: %s", path.text, strerror(errno));
        json_decref(record);
        return -1;
    }
    return json_object_set_new(files, part->name.text, record) < 0 ? fail(fault, "out of memory")
                                                                   : 0;
}

/* The link comes first, so that the file which is compared is the one which is kept. */
bool part_link(struct part *part, const char *earlier, const char *folder, struct status_page *page,
               json_t *files) {
    struct path path = path_join(folder, part->name.text);
    if (link(earlier, path.text) < 0)
        return false;
    uint64_t counted = page_get(page->disk_done);
    struct output output = {.take = compare_chunk,
                            .fd = open(path.text, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOFOLLOW),
                            .page = page};
    /* What counts is on the disk, and the cache could hide damage to that. */
    posix_fadvise(output.fd, 0, 0, POSIX_FADV_DONTNEED);
    struct fault ignored;
    struct stat status;
    json_t *record = output.fd < 0 ? NULL : put_part(&output, part, &ignored);
    bool is_same = record && fstat(output.fd, &status) == 0 &&
                   (uint64_t)status.st_size == output.bytes &&
                   json_object_set(files, part->name.text, record) == 0;
    json_decref(record);
    close_fd(&output.fd);
    if (!is_same) {
        unlink(path.text);
        page_set(page->disk_done, counted);
    }
    return is_same;
}

int text_write(const char *path, const struct buffer *text, struct fault *fault) {
    int fd = create(path);
    if (fd >= 0 && file_write_all(fd, text->data, text->size) < 0)
        close_fd(&fd);
    return fd < 0 || sync_and_close(fd) < 0
               ? fail(fault, "cannot write %s: %s", path, strerror(errno))
               : 0;
}
