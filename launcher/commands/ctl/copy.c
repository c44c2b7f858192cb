#include "launcher/commands/ctl/copy.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "config/base/files.h"
#include "config/base/number.h"
#include "launcher/base/support.h"

enum { CHUNK_BYTES = 1 << 20 };

int write_copy(const char *path, int fd, uint64_t bytes, const struct buffer *tail,
               struct fault *fault) {
    char *chunk = allocate(CHUNK_BYTES, 1);
    int copy = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    bool can_read = true, can_write = copy >= 0;
    for (uint64_t done = 0; can_read && can_write && done < bytes; done += CHUNK_BYTES) {
        size_t size = min_u64(CHUNK_BYTES, bytes - done);
        can_read = file_read_at(fd, chunk, size, done) == 0;
        can_write = !can_read || file_write_all(copy, chunk, size) == 0;
    }
    int result = 0;
    if (!can_read)
        result = fail(fault, "cannot read the original of %s: %s", path, strerror(errno));
    else if (!can_write || (tail && file_write_all(copy, tail->data, tail->size) < 0) ||
             fsync(copy) < 0)
        result = fail(fault, "cannot write %s: %s", path, strerror(errno));
    close_fd(&copy);
    free(chunk);
    return result;
}
