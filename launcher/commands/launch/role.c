#include "launcher/commands/launch/role.h"

#include <errno.h>
#include <string.h>

#include "launcher/commands/launch/discovery.h"
#include "launcher/plan/folder_name.h"
#include "launcher/system/process/port.h"

/* Returns a descriptor, or -1 with errno set. */
static int listen_at(const struct placement *placement, struct endpoint *endpoint) {
    int fd = endpoint_listen(endpoint);
    for (int tried = 1; fd < 0 && errno == EADDRINUSE && tried < placement->ports; tried++) {
        endpoint->port++;
        fd = endpoint_listen(endpoint);
    }
    return fd;
}

static int list_targets(const struct placement *placement, int own_port, struct buffer *targets,
                        struct fault *fault) {
    if (placement->ports == 0)
        return discovery_share(placement, own_port, targets, fault);
    struct endpoint target = placement->rendezvous;
    for (int i = 0; i < placement->ports; i++, target.port++)
        buffer_append(targets, &target, sizeof target);
    return 0;
}

static int check_named_port(const struct plan *plan, struct fault *fault) {
    const struct settings *settings = &plan->request->settings;
    struct port port = {.claim_fd = -1};
    int wanted = plan_named_port(plan);
    if (wanted > 0 && port_claim(&port, wanted) < 0)
        return fail(fault, "%s cannot be used: %s; name another, or leave it out for a free one",
                    settings_cite(settings, LAUNCH_MASTER_PORT).text, strerror(errno));
    port_release(&port);
    return 0;
}

static int meet(struct role *role, const struct plan *plan, struct endpoint *address,
                struct fault *fault) {
    const struct placement *placement = &plan->placement;
    int source = token_load(&plan->request->settings, &role->token, fault);
    if (source < 0)
        return -1;
    role->token_source = (enum token_source)source;
    bool by_hand = placement->starter == STARTED_BY_HAND;
    bool named_here = by_hand && placement->node_rank <= 0 && endpoint_is_here(address);
    if (placement->node_rank == 0 || named_here) {
        role->listener_fd = listen_at(placement, address);
        /* By hand, a port that is taken is most likely another of our launchers'. */
        if (role->listener_fd < 0 && (errno != EADDRINUSE || !by_hand))
            return fail(fault, "node 0 cannot listen on port %d: %s", address->port,
                        strerror(errno));
    }
    /* A node 0 that the address does not name is behind a forwarded port, or is a second node 0.
     * Dialing tells which. */
    role->dials = role->listener_fd < 0 || (by_hand && !named_here);
    if (list_targets(placement, address->port, &role->targets, fault) == 0)
        return 0;
    close_fd(&role->listener_fd);
    return -1;
}

int role_choose(struct role *role, const struct plan *plan, struct fault *fault) {
    struct endpoint address = plan->placement.rendezvous;
    *role = (struct role){.listener_fd = -1};
    const char *named = settings_text(&plan->request->settings, LAUNCH_RUN_DIR);
    snprintf(role->folder.text, sizeof role->folder.text, "%s", named ? named : "");
    if (plan->placement.most_nodes > 1 && meet(role, plan, &address, fault) < 0)
        return -1;
    if (plan->placement.most_nodes > 1 && role->listener_fd < 0) {
        if (!named && plan->placement.starter == STARTED_BY_SRUN)
            role->folder = folder_name_for_slurm(plan);
        return 0;
    }
    role->office = office_plan(plan, &address);
    int result = check_named_port(plan, fault) < 0 ? -1 : office_begin(role->office, plan, fault);
    if (result != OFFICE_HELD)
        return result;
    role->held = role->office->lease;
    role->folder = role->office->name;
    role->dials = true;
    office_release(role->office, NULL);
    role->office = NULL;
    close_fd(&role->listener_fd);
    return 0;
}

void role_free(struct role *role) {
    office_release(role->office, NULL);
    close_fd(&role->listener_fd);
    buffer_free(&role->token);
    buffer_free(&role->targets);
}
