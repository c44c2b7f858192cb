#include "runtime/comm/group.h"

#include <stdlib.h>

#include "config/base/words.h"
#include "runtime/protocol/result.h"

/* NCCL cannot use a MIG instance. */
static bool has_whole_gpu(void) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    return getenv(DEVICE_VARIABLE) && !(visible && starts_with(visible, "MIG-"));
}

/* By NCCL if every worker has a GPU that it can use, and otherwise by MPI. */
static int open_network(struct group *group, struct fault *fault) {
    struct link *link = group->link;
    struct device *gpu = NULL;
    struct nccl_id id = {{0}};
    struct fault why_not = {""};
    bool has_driver = has_whole_gpu() && gpu_choose(&why_not) >= 0;
    void *programs_context = has_driver ? gpu_current_context() : NULL;
    bool by_nccl = has_driver && gpu_open(NULL, NULL, &gpu, &why_not) == 0 &&
                   nccl_prepare(link, gpu, &id, &why_not) == 0;
    int result = link_bootstrap(link, &by_nccl, &id, sizeof id, fault);
    if (result == 0 && !by_nccl && link->members.group > 0)
        result = fail_as(ACCEL_ERROR_SYSTEM, fault, "not every worker can use NCCL%s%s",
                         why_not.text[0] ? ": " : "", why_not.text);
    if (result == 0)
        result = by_nccl
                     ? nccl_transport_open(link, gpu, &id, group->timeout_s, &group->network, fault)
                     : mpi_transport_open(link, &group->network, fault);
    if (result == ACCEL_ERROR_SETTINGS && why_not.text[0])
        fault_set(fault, "%s; NCCL would serve in its place, but: %s", fault->text, why_not.text);
    if (gpu)
        gpu->ops->close(gpu);
    if (has_driver)
        gpu_enter_context(programs_context);
    return result;
}

static int open_channel(struct group *group, struct fault *fault) {
    struct link *link = group->link;
    int result = machine_enter_arena(&group->machine, link, fault);
    if (result == 0 && link->members.local_count == link->members.count) {
        result = shm_channel_open(&group->machine, &group->channel, fault);
    } else if (result == 0) {
        enum phase interrupted = link_begin_wait(link);
        result = open_network(group, fault);
        link_enter(link, interrupted);
        if (result == 0)
            result = network_channel_open(&group->machine, group->network, &group->channel, fault);
    }
    group->collective.channel = group->channel;
    group->collective.left_at_ns = 0;
    return result;
}

static int find_machines(struct group *group, struct fault *fault) {
    const struct link *link = group->link;
    int machines = 1, *firsts = (int *)group->whole.firsts;
    if (group->network) {
        buffer_append(collective_prepare(&group->collective, (struct call){.kind = CALL_START}),
                      &link->first_local, sizeof link->first_local);
        int result = collective_all_gather(&group->collective, fault);
        if (result < 0)
            return result;
        for (int rank = 1; rank < link->workers; rank++)
            if (*(const int *)collective_part(&group->collective, rank, NULL) == rank)
                firsts[machines++] = rank;
    }
    firsts[machines] = link->workers;
    group->whole.machines = machines;
    return 0;
}

void group_describe(const struct group *group, const struct members *members,
                    struct topology *topology) {
    int *firsts = (int *)topology->firsts;
    topology->machines = 0;
    for (int machine = 1; machine <= group->whole.machines; machine++) {
        int end = members->count == 1 ? 1 : members_below(members, group->whole.firsts[machine]);
        if (end > firsts[topology->machines])
            firsts[++topology->machines] = end;
    }
}

int group_init(struct group *group, struct link *link, double timeout_s, struct fault *fault) {
    *group = (struct group){.link = link,
                            .whole.firsts = calloc((size_t)link->workers + 1, sizeof(int)),
                            .topology.firsts = calloc((size_t)link->workers + 1, sizeof(int)),
                            .timeout_s = timeout_s};
    return collective_init(&group->collective, link->workers) && group->whole.firsts &&
                   group->topology.firsts
               ? 0
               : fail_memory(fault);
}

int group_open(struct group *group, struct fault *fault) {
    int result = open_channel(group, fault);
    if (result == 0)
        result = find_machines(group, fault);
    if (result == 0)
        group_describe(group, &group->link->members, &group->topology);
    return result;
}

static void close_channel(struct group *group) {
    if (group->channel)
        group->channel->ops->close(group->channel);
    group->collective.channel = group->channel = NULL;
}

static void retire(struct group *group, struct transport **transport) {
    if (*transport)
        buffer_append(&group->retired, (void *)transport, sizeof(struct transport *));
    *transport = NULL;
}

/* The oldest comes last, since closing that is what finalises MPI. */
static void retire_all(struct group *group) {
    retire(group, &group->across);
    retire(group, &group->within);
    retire(group, &group->network);
}

int group_reopen(struct group *group, struct fault *fault) {
    close_channel(group);
    retire_all(group);
    group_describe(group, &group->link->members, &group->topology);
    return group->retired.failed ? fail_memory(fault) : open_channel(group, fault);
}

static int open_nccl(struct group *group, struct device *gpu, struct transport **transport,
                     struct fault *fault) {
    struct nccl_id id = {{0}};
    int result = collective_agree(&group->collective, CALL_START,
                                  nccl_prepare(group->link, gpu, &id, fault), fault);
    if (result == 0)
        result = group->channel->ops->broadcast(group->channel, &id, sizeof id, 0, fault);
    return result < 0
               ? result
               : nccl_transport_open(group->link, gpu, &id, group->timeout_s, transport, fault);
}

/* A transport of its own for each use, since each has a thread of its own and none may wait for
 * another. */
int group_connect(struct group *group, struct device *device, struct fault *fault) {
    bool on_host = device == &host_device;
    int result = 0;
    if (!on_host && group->link->members.count > group->topology.machines)
        result = open_nccl(group, device, &group->within, fault);
    if (result < 0 || group->topology.machines == 1)
        return result;
    return on_host ? mpi_transport_open(group->link, &group->across, fault)
                   : open_nccl(group, device, &group->across, fault);
}

void group_cancel(struct group *group) {
    if (group->within)
        group->within->cancelled = true;
    if (group->across)
        group->across->cancelled = true;
}

static void abort_transport(struct transport *transport) {
    if (transport)
        transport->ops->abort(transport);
}

void group_abort(struct group *group) {
    abort_transport(group->across);
    abort_transport(group->within);
    abort_transport(group->network);
}

static bool close_retired(struct group *group, bool together) {
    struct transport **all = (struct transport **)group->retired.data;
    void *programs_context = gpu_current_context();
    for (size_t i = 0; i < group->retired.size / sizeof(struct transport *); i++)
        group->is_stuck |= !all[i]->ops->close(all[i], together);
    gpu_enter_context(programs_context);
    buffer_free(&group->retired);
    return !group->is_stuck;
}

bool group_close_retired(struct group *group) {
    return close_retired(group, true);
}

bool group_disconnect(struct group *group, bool together) {
    /* Both are aborted before either is waited for, since NCCL may wait in one for a kernel of the
     * other's. */
    abort_transport(group->across);
    abort_transport(group->within);
    retire_all(group);
    return close_retired(group, together);
}

void group_close(struct group *group) {
    collective_free(&group->collective);
    close_channel(group);
    machine_free(&group->machine);
    free((void *)group->whole.firsts);
    free((void *)group->topology.firsts);
}
