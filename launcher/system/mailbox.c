#include "launcher/system/mailbox.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/words.h"

struct path mailbox_path(const char *folder, const char *name, const char *suffix) {
    char whole[96];
    snprintf(whole, sizeof whole, "%.64s%s", name, suffix);
    return path_join(folder, whole);
}

int mailbox_open(const char *folder, bool is_new, struct fault *fault) {
    struct stat status;
    if ((mkdir(folder, 0700) < 0 && errno != EEXIST) || lstat(folder, &status) < 0)
        return fail(fault, "cannot make %s: %s", folder, strerror(errno));
    if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || chmod(folder, 0700) < 0)
        return fail(fault, "%s is not a folder of yours", folder);
    char name[64];
    struct buffer stale = {0};
    while (is_new && mailbox_take(folder, name, &stale)) {
    }
    buffer_free(&stale);
    return 0;
}

/* The owner is checked too, since whoever can write in the run folder could replace control/. */
static bool read_request(int folder, const char *name, struct buffer *request) {
    struct stat status;
    int fd = openat(folder, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    buffer_truncate(request, 0);
    bool sound = fd >= 0 && fstat(fd, &status) == 0 &&
                 (status.st_uid == geteuid() || status.st_uid == 0) &&
                 file_read_rest(fd, 64, request) == 0;
    close_fd(&fd);
    return unlinkat(folder, name, 0) == 0 && sound;
}

bool mailbox_take(const char *folder, char name[64], struct buffer *request) {
    DIR *entries = opendir(folder);
    bool found = false;
    for (const struct dirent *entry; entries && !found && (entry = readdir(entries));) {
        found = ends_with(entry->d_name, ".ask") &&
                read_request(dirfd(entries), entry->d_name, request);
        snprintf(name, 64, "%.*s", (int)strcspn(entry->d_name, "."), entry->d_name);
    }
    if (entries)
        closedir(entries);
    return found;
}

int mailbox_put(const char *folder, const char *name, const char *suffix, const char *text) {
    struct path draft = mailbox_path(folder, name, ".draft");
    int fd = open(draft.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (fd >= 0) /* whatever the umask, since root may be asking another user's job */
        fchmod(fd, 0644);
    int result = fd < 0 ? -1 : file_write_all(fd, text, strlen(text));
    close_fd(&fd);
    return result < 0 ? -1 : rename(draft.text, mailbox_path(folder, name, suffix).text);
}
