#include "runtime/protocol/protocol.h"

#include <errno.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "config/base/files.h"

union rights {
    struct cmsghdr header;
    char room[CMSG_SPACE(LINK_FD_COUNT * sizeof(int))];
};

static socklen_t abstract_address(const char *name, size_t size, struct sockaddr_un *address) {
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    size = min_u64(size, sizeof address->sun_path - 1);
    memcpy(address->sun_path + 1, name, size);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + size);
}

/* Returns `fd`, or closes it. An abstract socket has no file permissions to rely on. */
static int require_same_user(int fd, pid_t *peer) {
    struct ucred credentials = {0};
    socklen_t size = sizeof credentials;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &credentials, &size) < 0 ||
        credentials.uid != geteuid()) {
        errno = EPERM;
        close_fd(&fd);
    }
    *peer = credentials.pid;
    return fd;
}

int link_listen(const char *name) {
    struct sockaddr_un address;
    socklen_t size = abstract_address(name, strlen(name), &address);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    if (fd >= 0 && (bind(fd, (struct sockaddr *)&address, size) < 0 || listen(fd, SOMAXCONN) < 0))
        close_fd(&fd);
    return fd;
}

int link_accept(int listener, pid_t *peer) {
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
    return fd < 0 ? -1 : require_same_user(fd, peer);
}

int link_connect(const char *address, int *rank) {
    const char *colon = strchr(address, ':');
    if (!colon || strlen(colon) > 8) {
        errno = EINVAL;
        return -1;
    }
    *rank = 0;
    for (const char *digit = colon + 1; *digit; digit++)
        *rank = *rank * 10 + (*digit - '0');

    struct sockaddr_un target;
    socklen_t size = abstract_address(address, (size_t)(colon - address), &target);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    while (fd >= 0 && connect(fd, (struct sockaddr *)&target, size) < 0)
        if (errno != EINTR)
            close_fd(&fd);
    pid_t launcher = 0;
    if (fd < 0 || require_same_user(fd, &launcher) < 0)
        return -1;
    prctl(PR_SET_PTRACER, launcher);
    return fd;
}

int link_send(int fd, struct link_header header, const char *text, size_t size, const int *fds) {
    header.version = LINK_VERSION;
    struct iovec parts[] = {{&header, sizeof header},
                            {(char *)text, min_u64(size, LINK_MOST_TEXT)}};
    struct msghdr packet = {.msg_iov = parts, .msg_iovlen = COUNT_OF(parts)};
    union rights rights = {.room = {0}};
    if (fds) {
        packet.msg_control = &rights;
        packet.msg_controllen = sizeof rights.room;
        rights.header.cmsg_len = CMSG_LEN(LINK_FD_COUNT * sizeof(int));
        rights.header.cmsg_level = SOL_SOCKET;
        rights.header.cmsg_type = SCM_RIGHTS;
        memcpy(rights.room + CMSG_LEN(0), fds, LINK_FD_COUNT * sizeof(int));
    }
    while (sendmsg(fd, &packet, MSG_NOSIGNAL) < 0)
        if (errno != EINTR)
            return -1;
    return 0;
}

int link_receive(int fd, struct link_message *message, int *fds) {
    struct iovec parts[] = {{&message->header, sizeof message->header},
                            {message->text, LINK_MOST_TEXT}};
    union rights rights = {.room = {0}};
    struct msghdr packet = {.msg_iov = parts,
                            .msg_iovlen = COUNT_OF(parts),
                            .msg_control = fds ? &rights : NULL,
                            .msg_controllen = fds ? sizeof rights.room : 0};
    ssize_t size = 0;
    /* A peer that died with mail unread reports ECONNRESET once, ahead of its own last words. */
    while ((size = recvmsg(fd, &packet, MSG_CMSG_CLOEXEC)) < 0)
        if (errno != EINTR && errno != ECONNRESET)
            return -1;
    if ((size_t)size < sizeof message->header)
        return 0;
    message->text_size = (size_t)size - sizeof message->header;
    message->text[message->text_size] = '\0';
    if (fds && rights.header.cmsg_len == CMSG_LEN(LINK_FD_COUNT * sizeof(int)))
        memcpy(fds, rights.room + CMSG_LEN(0), LINK_FD_COUNT * sizeof(int));
    return 1;
}
