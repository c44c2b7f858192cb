/* Prints the table of accel-gpu(7), or with an argument that of accel-sharding(7): what the runtime
 * would plan for large jobs on GPUs. A test compares the pages with these. Each figure is the
 * largest over all ranks. */
#include <math.h>
#include <stdio.h>

#include "runtime/gradients/plan.h"
#include "runtime/math/shards.h"

enum { GPUS_PER_MACHINE = 8, MOST_MACHINES = 64 };

static struct topology topology_of(int gpus, int firsts[MOST_MACHINES + 1]) {
    struct topology topology = {0, firsts};
    for (int rank = 0; rank < gpus; rank += GPUS_PER_MACHINE)
        firsts[topology.machines++] = rank;
    firsts[topology.machines] = gpus;
    return topology;
}

static struct plan_request request_for(const struct topology *topology, int rank, uint64_t floats,
                                       uint64_t micro_batches) {
    return (struct plan_request){.topology = topology,
                                 .rank = rank,
                                 .floats = floats,
                                 .dealing = DEALT_IN_ROUNDS,
                                 .window = micro_batches,
                                 .last_window = micro_batches,
                                 .exact = true,
                                 .on_gpu = true,
                                 .lends_mean = true};
}

static bool print_row(double billions, int gpus, uint64_t micro_batches) {
    int firsts[MOST_MACHINES + 1];
    struct topology topology = topology_of(gpus, firsts);
    double bytes = 0, within = 0, across = 0;
    for (int rank = 0; rank < gpus; rank++) {
        struct exchange_plan plan;
        struct plan_request request =
            request_for(&topology, rank, (uint64_t)llround(billions * 1e9), micro_batches);
        if (!plan_exchange(&plan, &request))
            return false;
        bytes = fmax(bytes, (double)plan_bytes(&plan));
        within = fmax(within, plan_traffic(&plan).within);
        across = fmax(across, plan_traffic(&plan).across);
    }
    printf("| %gB | %d | %d | %.1f GB | %.1f GB | %.1f GB |\n", billions, gpus, (int)micro_batches,
           bytes / 1e9, within / 1e9, across / 1e9);
    return true;
}

enum { LAYERS = 32, WIDTH = 4096, INNER = 11008, VOCABULARY = 64000, TENSORS = 9 * LAYERS + 3 };

/* A decoder of the usual shape, whose vocabulary brings it to 7.0 billion parameters. */
static uint64_t describe_model(uint64_t sizes[TENSORS]) {
    uint64_t total = 0, count = 0;
    for (int layer = 0; layer < LAYERS; layer++)
        for (int i = 0; i < 9; i++)
            sizes[count++] = (uint64_t)WIDTH * (i < 4 ? WIDTH : i < 7 ? INNER : 1);
    sizes[count++] = WIDTH;
    sizes[count] = sizes[count + 1] = (uint64_t)WIDTH * VOCABULARY;
    for (size_t i = 0; i < TENSORS; i++)
        total += sizes[i];
    return total;
}

/* The row of the rank that needs the most. AdamW keeps two floats for each parameter. */
static bool print_sharded_row(int gpus, uint64_t micro_batches, int copies) {
    int firsts[MOST_MACHINES + 1], shard_of[TENSORS];
    struct topology topology = topology_of(gpus, firsts);
    uint64_t sizes[TENSORS], floats = describe_model(sizes);
    double weights = 4e-9 * (double)floats, state = 0, buffers = 0;
    if (!shards_divide(sizes, TENSORS, gpus, shard_of))
        return false;
    for (int rank = 0; rank < gpus; rank++) {
        struct exchange_plan plan;
        struct plan_request request = request_for(&topology, rank, floats, micro_batches);
        request.copies = copies;
        for (size_t i = 0; i < TENSORS; i++)
            if (copies == 0 || shard_is_owned_by(&topology, copies, shard_of[i], rank))
                request.owned_floats += sizes[i];
        if (!plan_exchange(&plan, &request))
            return false;
        double own_state = 8e-9 * (double)request.owned_floats,
               own_buffers = 1e-9 * (double)plan_bytes(&plan);
        if (own_state + own_buffers > state + buffers) {
            state = own_state;
            buffers = own_buffers;
        }
    }
    printf("| %d | %d | %s | %.1f GB | %.1f GB | %.1f GB | %.1f GB |\n", gpus, (int)micro_batches,
           (const char *[]){"off", "1", "2"}[copies], weights, state, buffers,
           weights + state + buffers);
    return true;
}

static int print_sharded_table(void) {
    static const int jobs[][3] = {{8, 64, 0}, {8, 64, 2}, {8, 64, 1},  {7, 64, 2},
                                  {7, 64, 1}, {7, 56, 2}, {64, 512, 2}};
    puts("| GPUs | Micro-batches | Copies | Weights | AdamW | Gradient's buffers | Together |\n"
         "|---|---|---|---|---|---|---|");
    for (size_t i = 0; i < COUNT_OF(jobs); i++)
        if (!print_sharded_row(jobs[i][0], (uint64_t)jobs[i][1], jobs[i][2]))
            return 1;
    return 0;
}

int main(int argc, char **argv) {
    (void)argv;
    if (argc > 1)
        return print_sharded_table();
    static const double sizes[] = {1.3, 7};
    static const int jobs[][2] = {{8, 64}, {7, 64}, {64, 512}, {64, 448}, {512, 512}};
    puts("| Parameters | GPUs | Micro-batches | Memory | Sent within its machine | Sent to others "
         "|\n"
         "|---|---|---|---|---|---|");
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        for (size_t j = 0; j < COUNT_OF(jobs); j++)
            if (!print_row(sizes[i], jobs[j][0], (uint64_t)jobs[j][1]))
                return 1;
    return 0;
}
