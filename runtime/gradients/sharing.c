#include "runtime/gradients/sharing.h"

#include <stdlib.h>

#include "runtime/protocol/result.h"

/* One shard's way to this machine's workers. */
struct route {
    int relay;         /* a rank */
    bool is_remote;    /* no owner is on this machine */
    bool is_owned;     /* by this worker */
    uint64_t place;    /* of its chunk among all */
    size_t first, end; /* in the order */
    /* While the values travel: */
    uint64_t bytes_left;
    size_t next;     /* in the order */
    uint64_t offset; /* in that parameter */
};

static struct route route_to(const struct exchange_plan *plan, int machine, int shard) {
    const struct topology *topology = plan->of.topology;
    int owners[MOST_SHARD_COPIES];
    shard_owners(topology, plan->of.copies, shard, owners);
    struct route route = {.relay = topology->firsts[machine] +
                                   shard % topology_workers_on(topology, machine),
                          .is_remote = true};
    for (int copy = plan->of.copies - 1; copy >= 0; copy--) {
        route.is_owned |= owners[copy] == plan->of.rank;
        if (topology_machine_of(topology, owners[copy]) == machine) {
            route.relay = owners[copy];
            route.is_remote = false;
        }
    }
    return route;
}

static void sort_parameters(struct sharing *sharing, int shards) {
    const struct registry *registry = sharing->reducer->registry;
    struct route *routes = sharing->routes;
    for (size_t i = 0; i < registry->trainable_count; i++)
        routes[registry->trainable[i]->shard].next++;
    for (int shard = 1; shard < shards; shard++)
        routes[shard].first = routes[shard].end = routes[shard - 1].first + routes[shard - 1].next;
    for (size_t i = 0; i < registry->trainable_count; i++)
        sharing->order[routes[registry->trainable[i]->shard].end++] = i;
}

/* A relay's chunks lie together, so that it sends each of the machine's GPUs one message. */
static void place_chunks(struct sharing *sharing, int shards) {
    const struct exchange_plan *plan = sharing->reducer->plan;
    uint64_t place = 0, floats = plan->chunk_bytes / sizeof(float);
    for (int worker = 0; worker < plan->workers_here; worker++) {
        sharing->parts[worker].first = place * floats;
        for (int shard = 0; shard < shards; shard++)
            if (sharing->routes[shard].relay == plan->of.rank - plan->worker + worker)
                sharing->routes[shard].place = place++;
        sharing->parts[worker].end = place * floats;
    }
}

int sharing_open(struct sharing *sharing, struct reducer *reducer, struct fault *fault) {
    const struct exchange_plan *plan = reducer->plan;
    int shards = topology_workers(plan->of.topology);
    uint64_t bytes = plan->chunk_bytes * (uint64_t)shards;
    *sharing = (struct sharing){
        .reducer = reducer,
        .routes = calloc((size_t)shards, sizeof *sharing->routes),
        .order = calloc(reducer->registry->trainable_count + 1, sizeof *sharing->order),
        .parts = calloc((size_t)plan->workers_here, sizeof *sharing->parts),
        .transfers = calloc(2 * (size_t)shards, sizeof *sharing->transfers),
        .chunks = plan->of.on_gpu ? reducer->device->ops->allocate(reducer->device, bytes)
                                  : machine_allocate(&reducer->group->machine, 2 * bytes, fault)};
    if (!sharing->routes || !sharing->order || !sharing->parts || !sharing->transfers ||
        !sharing->chunks)
        return fail_as(ACCEL_ERROR_MEMORY, fault, "the system refused them");
    for (int shard = 0; shard < shards; shard++)
        sharing->routes[shard] = route_to(plan, plan->machine, shard);
    sort_parameters(sharing, shards);
    place_chunks(sharing, shards);
    return 0;
}

void sharing_free(struct sharing *sharing) {
    struct reducer *reducer = sharing->reducer;
    if (reducer && reducer->plan->of.on_gpu)
        reducer->device->ops->release(reducer->device, sharing->chunks);
    free(sharing->routes);
    free(sharing->order);
    free(sharing->parts);
    free(sharing->transfers);
}

static uint64_t bytes_of(const accel_tensor *parameter, float *const *floats) {
    return floats ? parameter->elements * sizeof(float) : parameter->bytes;
}

/* Copies the shard's next bytes into its chunk on an owner, and out of it on the others. */
static void copy_chunk(struct sharing *sharing, struct route *route, char *chunks,
                       float *const *floats) {
    const struct reducer *reducer = sharing->reducer;
    struct device *device = reducer->within.device;
    char *chunk = chunks + route->place * reducer->plan->chunk_bytes;
    for (uint64_t room = reducer->plan->chunk_bytes; room > 0 && route->next < route->end;) {
        size_t index = sharing->order[route->next];
        const accel_tensor *parameter = reducer->registry->trainable[index];
        uint64_t bytes = min_u64(room, bytes_of(parameter, floats) - route->offset);
        if (bytes > 0) {
            char *values = (char *)(floats ? floats[index] : parameter->data) + route->offset;
            device->ops->copy(device, route->is_owned ? chunk : values,
                              route->is_owned ? values : chunk, bytes);
        }
        chunk += bytes;
        room -= bytes;
        route->offset += bytes;
        if (route->offset == bytes_of(parameter, floats)) {
            route->next++;
            route->offset = 0;
        }
    }
}

static struct transfer transfer_of(const struct sharing *sharing, char *chunks, int shard,
                                   int peer) {
    const struct exchange_plan *plan = sharing->reducer->plan;
    const struct route *route = &sharing->routes[shard];
    return (struct transfer){
        chunks + route->place * plan->chunk_bytes,
        round_up(min_u64(route->bytes_left, plan->chunk_bytes), TRANSPORT_UNIT_BYTES), peer,
        shard == plan->of.rank};
}

/* Only first owners send, so two ranks exchange at most one chunk each way. */
static int cross_machines(struct sharing *sharing, char *chunks, struct fault *fault) {
    const struct exchange_plan *plan = sharing->reducer->plan;
    const struct topology *topology = plan->of.topology;
    struct transport *across = sharing->reducer->across.transport;
    struct device *device = sharing->reducer->within.device;
    int rank = plan->of.rank;
    size_t count = 0;
    for (int machine = 0; sharing->routes[rank].bytes_left > 0 && machine < topology->machines;
         machine++) {
        struct route theirs = route_to(plan, machine, rank);
        if (theirs.is_remote)
            sharing->transfers[count++] = transfer_of(sharing, chunks, rank, theirs.relay);
    }
    for (int shard = 0; shard < topology_workers(topology); shard++) {
        const struct route *route = &sharing->routes[shard];
        if (route->is_remote && route->relay == rank && route->bytes_left > 0)
            sharing->transfers[count++] = transfer_of(sharing, chunks, shard, shard);
    }
    int result = count > 0 ? device->ops->wait(device, fault) : 0;
    return result < 0 || count == 0
               ? result
               : across->ops->transfer(across, sharing->transfers, count, fault);
}

static int pass_within_machine(struct sharing *sharing, struct fault *fault) {
    struct reducer *reducer = sharing->reducer;
    if (!reducer->plan->of.on_gpu)
        return barrier_pass(&reducer->barrier, true, fault);
    for (int worker = 0; worker < reducer->within.members; worker++)
        reducer->within.parts[worker] = sharing->parts[worker];
    return stage_all_gather(&reducer->within, (float *)sharing->chunks, fault);
}

/* On the host the two sets of chunks alternate, so everybody has passed a barrier between reading
 * one and anybody's writing it again. */
static int take_turn(struct sharing *sharing, uint64_t turn, float *const *floats,
                     struct fault *fault) {
    const struct exchange_plan *plan = sharing->reducer->plan;
    struct device *device = sharing->reducer->within.device;
    int shards = topology_workers(plan->of.topology);
    char *chunks =
        sharing->chunks + (plan->of.on_gpu ? 0 : turn % 2 * (uint64_t)shards * plan->chunk_bytes);
    for (struct route *route = sharing->routes; route < sharing->routes + shards; route++)
        if (route->is_owned && route->relay == plan->of.rank)
            copy_chunk(sharing, route, chunks, floats);
    int result = cross_machines(sharing, chunks, fault);
    if (result == 0)
        result = pass_within_machine(sharing, fault);
    for (struct route *route = sharing->routes; result == 0 && route < sharing->routes + shards;
         route++) {
        if (!route->is_owned)
            copy_chunk(sharing, route, chunks, floats);
        route->bytes_left -= min_u64(route->bytes_left, plan->chunk_bytes);
    }
    link_progress(sharing->reducer->group->link);
    return result < 0 ? result : device->ops->wait(device, fault);
}

int sharing_run(struct sharing *sharing, float *const *floats, struct fault *fault) {
    const struct exchange_plan *plan = sharing->reducer->plan;
    accel_tensor *const *parameters = sharing->reducer->registry->trainable;
    uint64_t largest = 0;
    for (int shard = 0; shard < topology_workers(plan->of.topology); shard++) {
        struct route *route = &sharing->routes[shard];
        route->next = route->first;
        route->offset = route->bytes_left = 0;
        for (size_t i = route->first; i < route->end; i++)
            route->bytes_left += bytes_of(parameters[sharing->order[i]], floats);
        largest = max_u64(largest, route->bytes_left);
    }
    int result = 0;
    for (uint64_t turn = 0; result == 0 && turn * plan->chunk_bytes < largest; turn++)
        result = take_turn(sharing, turn, floats, fault);
    return result;
}
