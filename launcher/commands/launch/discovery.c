#include "launcher/commands/launch/discovery.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "launcher/net/peer.h"
#include "launcher/system/mpi/host.h"

struct answer {
    char targets[2048]; /* each followed by a blank */
    struct fault fault;
};

static void list_addresses(const struct placement *placement, int port, struct buffer *out) {
    uv_interface_address_t *interfaces = NULL;
    int count = 0;
    if (endpoint_is_loopback(&placement->rendezvous)) {
        buffer_printf(out, "%s:%d ", placement->rendezvous.host, port);
        return;
    }
    uv_interface_addresses(&interfaces, &count);
    for (int i = 0; i < count; i++) {
        const struct sockaddr_in6 *address = &interfaces[i].address.address6;
        bool needs_scope =
            address->sin6_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address->sin6_addr);
        if (!interfaces[i].is_internal && !needs_scope)
            buffer_printf(out, "[%s]:%d ", address_text((const struct sockaddr *)address).text,
                          port);
    }
    uv_free_interface_addresses(interfaces, count);
}

static int ask_mpirun(struct answer *answer, struct fault *fault) {
    int ends[2];
    pid_t child = pipe2(ends, O_CLOEXEC) == 0 ? fork() : -1;
    if (child < 0)
        return fail(fault, "cannot start a process: %s", strerror(errno));
    if (child == 0) {
        const struct pmix_plugin *plugin = pmix_plugin_load(&answer->fault);
        if (plugin)
            plugin->share(answer->targets, sizeof answer->targets, &answer->fault);
        _exit(file_write_all(ends[1], answer, sizeof *answer) < 0);
    }
    close(ends[1]);
    /* One write, and smaller than PIPE_BUF. */
    bool answered = read(ends[0], answer, sizeof *answer) == sizeof *answer;
    close(ends[0]);
    waitpid(child, NULL, 0);
    if (answered && !answer->fault.text[0])
        return 0;
    return fail(fault, "cannot find node 0 through mpirun: %s; name it with --rendezvous",
                answered ? answer->fault.text : "libpmix crashed");
}

int discovery_share(const struct placement *placement, int port, struct buffer *targets,
                    struct fault *fault) {
    _Static_assert(sizeof(struct answer) <= PIPE_BUF, "it must arrive whole");
    struct answer answer = {0};
    struct buffer own = {0};
    if (placement->node_rank == 0)
        list_addresses(placement, port, &own);
    snprintf(answer.targets, sizeof answer.targets, "%s", buffer_text(&own));
    buffer_free(&own);
    if (ask_mpirun(&answer, fault) < 0)
        return -1;
    for (char *rest = answer.targets; strchr(rest, ' ');) {
        struct endpoint target;
        if (endpoint_parse(strsep(&rest, " "), 0, &target, fault) == 0)
            buffer_append(targets, &target, sizeof target);
    }
    return targets->size > 0 ? 0 : fail(fault, "node 0 has no network address");
}
