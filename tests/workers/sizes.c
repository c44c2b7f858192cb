/* Prints the table of accel-gpu(7): what the runtime would plan for large jobs on GPUs. A test
 * compares the page with this. Each figure is the largest over all ranks. */
#include <math.h>
#include <stdio.h>

#include "runtime/gradients/plan.h"

enum { GPUS_PER_MACHINE = 8, MOST_MACHINES = 64 };

static bool print_row(double billions, int gpus, uint64_t micro_batches) {
    int firsts[MOST_MACHINES + 1];
    struct topology topology = {0, firsts};
    for (int rank = 0; rank < gpus; rank += GPUS_PER_MACHINE)
        firsts[topology.machines++] = rank;
    firsts[topology.machines] = gpus;
    double bytes = 0, within = 0, across = 0;
    for (int rank = 0; rank < gpus; rank++) {
        struct exchange_plan plan;
        if (!plan_exchange(&plan,
                           &(struct plan_request){.topology = &topology,
                                                  .rank = rank,
                                                  .floats = (uint64_t)llround(billions * 1e9),
                                                  .dealing = DEALT_IN_ROUNDS,
                                                  .window = micro_batches,
                                                  .last_window = micro_batches,
                                                  .exact = true,
                                                  .on_gpu = true,
                                                  .lends_mean = true}))
            return false;
        bytes = fmax(bytes, (double)plan_bytes(&plan));
        within = fmax(within, plan_traffic(&plan).within);
        across = fmax(across, plan_traffic(&plan).across);
    }
    printf("| %gB | %d | %d | %.1f GB | %.1f GB | %.1f GB |\n", billions, gpus, (int)micro_batches,
           bytes / 1e9, within / 1e9, across / 1e9);
    return true;
}

int main(void) {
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
