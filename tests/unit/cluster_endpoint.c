/* Listening for the rendezvous while another launcher tries to do the same. */
#include <criterion/criterion.h>
#include <errno.h>
#include <limits.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "launcher/net/endpoint.h"

static int collisions;

/* The kernel refuses both of two calls only if they overlap within a microsecond, which a test
 * cannot arrange. So this takes the C library's place, and refuses the next `collisions` calls. */
int listen(int fd, int n) {
    if (collisions == 0)
        return (int)syscall(SYS_listen, fd, n);
    collisions--;
    errno = EADDRINUSE;
    return -1;
}

Test(endpoint, a_port_is_taken_after_a_collision_that_nobody_won) {
    struct endpoint endpoint = {.host = "127.0.0.1"};
    collisions = 2;
    int fd = endpoint_listen(&endpoint), listening = 0;
    cr_assert_geq(fd, 0);
    getsockopt(fd, SOL_SOCKET, SO_ACCEPTCONN, &listening, &(socklen_t){sizeof listening});
    cr_assert(listening);
    close(fd);
}

Test(endpoint, a_port_on_which_another_listens_is_in_use) {
    struct endpoint endpoint = {.host = "127.0.0.1"};
    int winner = endpoint_listen(&endpoint);
    cr_assert_geq(winner, 0);
    int loser = endpoint_listen(&endpoint), cause = errno;
    cr_assert_eq(loser, -1);
    cr_assert_eq(cause, EADDRINUSE);
    close(winner);
}

Test(endpoint, endless_collisions_are_given_up) {
    collisions = INT_MAX;
    int fd = endpoint_listen(&(struct endpoint){.host = "127.0.0.1"}), cause = errno;
    cr_assert_eq(fd, -1);
    cr_assert_eq(cause, EADDRINUSE);
    cr_assert_gt(collisions, 0);
}
