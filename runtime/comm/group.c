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
    if (link->local_workers == link->workers)
        return shm_channel_open(&group->machine, &group->channel, fault);
    enum phase interrupted = link_begin_wait(link);
    int result = open_network(group, fault);
    link_enter(link, interrupted);
    return result < 0
               ? result
               : network_channel_open(&group->machine, group->network, &group->channel, fault);
}

static int find_machines(struct group *group, int *firsts, struct fault *fault) {
    const struct link *link = group->link;
    int machines = 1;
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
    group->topology.machines = machines;
    return 0;
}

int group_open(struct group *group, struct link *link, double timeout_s, struct fault *fault) {
    int *firsts = calloc((size_t)link->workers + 1, sizeof *firsts);
    *group = (struct group){.link = link, .topology.firsts = firsts, .timeout_s = timeout_s};
    int result = firsts ? machine_enter_arena(&group->machine, link, fault) : fail_memory(fault);
    if (result == 0)
        result = open_channel(group, fault);
    if (result == 0 && !collective_init(&group->collective, group->channel))
        result = fail_memory(fault);
    return result < 0 ? result : find_machines(group, firsts, fault);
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
    if (!on_host && group->link->workers > group->topology.machines)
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

bool group_disconnect(struct group *group, bool together) {
    /* Both are aborted before either is waited for, since NCCL may wait in one for a kernel of the
     * other's. The oldest is closed last, since that is the one which finalises MPI. */
    abort_transport(group->across);
    abort_transport(group->within);
    struct transport *all[] = {group->across, group->within, group->network};
    void *programs_context = gpu_current_context();
    bool closed = true;
    for (size_t i = 0; i < COUNT_OF(all); i++)
        closed &= !all[i] || all[i]->ops->close(all[i], together);
    gpu_enter_context(programs_context);
    group->across = group->within = group->network = NULL;
    return closed;
}

void group_close(struct group *group) {
    collective_free(&group->collective);
    if (group->channel)
        group->channel->ops->close(group->channel);
    machine_free(&group->machine);
    free((void *)group->topology.firsts);
}
