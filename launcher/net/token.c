#include "launcher/net/token.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <sodium.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/files.h"
#include "config/sources.h"

/* A shorter one could be guessed from a recorded handshake. */
enum { SHORTEST_TOKEN = 16, LONGEST_TOKEN = 4096 };

/* Nodes that share a home folder race to do this; link() lets exactly one win, with a whole file.
 */
static int create(const char *path) {
    struct path folder, draft;
    snprintf(folder.text, sizeof folder.text, "%s", path);
    snprintf(draft.text, sizeof draft.text, "%.4000s.XXXXXX", path);
    int fd = folder_make(dirname(folder.text)) < 0 ? -1 : mkstemp(draft.text);
    if (fd < 0)
        return -1;
    unsigned char secret[32];
    char text[2 * sizeof secret + 1];
    randombytes_buf(secret, sizeof secret);
    sodium_bin2hex(text, sizeof text, secret, sizeof secret);
    text[sizeof text - 1] = '\n';
    bool made = file_write_all(fd, text, sizeof text) == 0 && fsync(fd) == 0 &&
                (link(draft.text, path) == 0 || errno == EEXIST);
    int cause = errno;
    close(fd);
    unlink(draft.text);
    errno = cause;
    return made ? 0 : -1;
}

static int read_file(const char *path, struct buffer *token, struct fault *fault) {
    if (access(path, F_OK) < 0 && create(path) < 0)
        return fail(fault, "cannot make the token file %s: %s; set " TOKEN_VARIABLE " instead",
                    path, strerror(errno));
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK), result = 0;
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0 || file_read_rest(fd, LONGEST_TOKEN, token) < 0)
        result = fail(fault, "cannot read the token file %s: %s", path, strerror(errno));
    else if (status.st_uid != geteuid() || (status.st_mode & 077))
        result = fail(fault, "the token file %s must be yours alone; try chmod 600", path);
    close_fd(&fd);
    return result;
}

int token_load(const struct settings *settings, struct buffer *token, struct fault *fault) {
    if (sodium_init() < 0)
        return fail(fault, "libsodium cannot start");
    const char *source = TOKEN_VARIABLE, *given = getenv(TOKEN_VARIABLE);
    enum token_source found = TOKEN_GIVEN;
    struct path personal = sources_personal_file("token");
    if (given && *given) {
        buffer_puts(token, given);
    } else {
        source = settings_has(settings, CLUSTER_TOKEN_FILE)
                     ? settings_text(settings, CLUSTER_TOKEN_FILE)
                     : personal.text;
        found = access(source, F_OK) < 0 ? TOKEN_MADE : TOKEN_READ;
        if (read_file(source, token, fault) < 0)
            return -1;
    }
    buffer_truncate(token, strcspn(buffer_text(token), "\r\n"));
    if (token->size < SHORTEST_TOKEN)
        return fail(fault, "the token in %s needs at least %d characters", source, SHORTEST_TOKEN);
    return (int)found;
}
