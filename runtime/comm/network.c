/* The channel between machines. Every rank first sends an envelope with its message's size. Most
 * messages fit in there, and what does not follows in pieces of one size for all ranks. */
#include <stdlib.h>
#include <string.h>

#include "runtime/comm/channel.h"
#include "runtime/protocol/result.h"

struct envelope {
    uint64_t size;
    char bytes[SMALL_PART_BYTES - sizeof(uint64_t)];
};

struct network {
    struct channel base;
    struct machine *machine;
    struct transport *transport;
    struct buffer pieces;
    enum phase interrupted; /* by the present wait, as is the next */
    void *programs_context; /* which need not be on the GPU that NCCL uses */
    struct envelope envelopes[];
};

/* While NCCL waits, a kernel spins on the GPU. So the machine's workers meet here first, and none
 * takes its GPU from a gradient that another of them still has to send there. */
static int begin_wait(struct network *network, struct fault *fault) {
    bool on_gpu = network->transport->device != &host_device;
    int result = on_gpu ? machine_barrier(network->machine, fault) : 0;
    network->programs_context = gpu_current_context();
    network->interrupted = link_begin_wait(network->base.link);
    return result;
}

static void end_wait(struct network *network) {
    gpu_enter_context(network->programs_context);
    link_enter(network->base.link, network->interrupted);
}

static uint64_t size_from(uint64_t total, uint64_t offset, uint64_t most) {
    return offset < total ? min_u64(total - offset, most) : 0;
}

static void unpack(struct gathered *all, int rank, uint64_t offset, const char *piece,
                   uint64_t room) {
    uint64_t size = all ? size_from(all->sizes[rank], offset, room) : 0;
    if (size > 0)
        memcpy(all->bytes.data + all->offsets[rank] + offset, piece, size);
}

static int gather_rest(struct network *network, const char *data, uint64_t size, uint64_t largest,
                       struct gathered *all, struct fault *fault) {
    const struct link *link = network->base.link;
    uint64_t workers = (uint64_t)link->members.count;
    uint64_t most = max_u64(LARGEST_ALL_GATHER_BYTES / TRANSPORT_UNIT_BYTES / workers, 1) *
                    TRANSPORT_UNIT_BYTES;
    for (uint64_t offset = sizeof network->envelopes->bytes; offset < largest; offset += most) {
        uint64_t each = round_up(size_from(largest, offset, most), TRANSPORT_UNIT_BYTES);
        buffer_truncate(&network->pieces, 0);
        char *pieces = buffer_extend(&network->pieces, workers * each);
        if (!pieces)
            return fail_memory(fault);
        if (offset < size)
            memcpy(pieces + (uint64_t)link->members.index * each, data + offset,
                   size_from(size, offset, each));
        int result = network->transport->ops->all_gather(network->transport, pieces, each, fault);
        if (result < 0)
            return result;
        for (int rank = 0; rank < link->members.count; rank++)
            unpack(all, rank, offset, pieces + (uint64_t)rank * each, each);
        link_progress(link);
    }
    return 0;
}

static int gather_all(struct network *network, const void *data, uint64_t size,
                      struct gathered *all, struct fault *fault) {
    int workers = network->base.link->members.count;
    struct envelope *envelopes = network->envelopes,
                    *own = &envelopes[network->base.link->members.index];
    own->size = size;
    if (size > 0)
        memcpy(own->bytes, data, min_u64(size, sizeof own->bytes));
    int result =
        network->transport->ops->all_gather(network->transport, envelopes, sizeof *own, fault);
    if (result < 0)
        return result;
    uint64_t largest = 0;
    for (int rank = 0; rank < workers; rank++) {
        largest = max_u64(largest, envelopes[rank].size);
        if (all)
            all->sizes[rank] = envelopes[rank].size;
    }
    if (all && !gathered_arrange(all, workers))
        return fail_memory(fault);
    for (int rank = 0; rank < workers; rank++)
        unpack(all, rank, 0, envelopes[rank].bytes, sizeof own->bytes);
    return gather_rest(network, data, size, largest, all, fault);
}

static int gather(struct channel *channel, const void *data, uint64_t size, struct gathered *all,
                  struct fault *fault) {
    struct network *network = (struct network *)channel;
    int result = begin_wait(network, fault);
    if (result == 0)
        result = gather_all(network, data, size, all, fault);
    end_wait(network);
    return result;
}

static int broadcast(struct channel *channel, void *data, uint64_t size, int root,
                     struct fault *fault) {
    struct network *network = (struct network *)channel;
    int result = begin_wait(network, fault);
    if (result == 0)
        result = network->transport->ops->broadcast(network->transport, data, size, root, fault);
    end_wait(network);
    return result;
}

static void close_channel(struct channel *channel) {
    buffer_free(&((struct network *)channel)->pieces);
    free(channel);
}

int network_channel_open(struct machine *machine, struct transport *transport,
                         struct channel **channel, struct fault *fault) {
    static const struct channel_ops ops = {gather, broadcast, close_channel};
    struct network *network =
        calloc(1, sizeof *network + (size_t)machine->link->members.count * sizeof(struct envelope));
    if (!network)
        return fail_memory(fault);
    network->base = (struct channel){&ops, machine->link};
    network->machine = machine;
    network->transport = transport;
    /* A rank may take any time over its own work. The supervisor tells that from a hang. */
    transport->patient = true;
    *channel = &network->base;
    return 0;
}
