/* The toy trainer, logging values at every place in a step. Argument: stop=STEP. */
#include <math.h>

#include "tests/workers/toy.h"

int main(int argc, char **argv) {
    (void)argc;
    accel_run *run = NULL;
    accel_open(&ACCEL_OPTIONS(.samples = 20), &run);
    struct toy toy = toy_register(run, 100);
    accel_start(run);
    accel_log_value(run, "baseline", toy.weights[0]);
    for (const accel_step *step; (step = accel_next_step(run));) {
        accel_log(run, "rank", accel_rank(run));
        accel_log(run, "replaced", 1);
        for (const accel_batch *batch; (batch = accel_next_batch(run));) {
            double loss = toy_backward(&toy, batch);
            accel_log(run, "loss_again", loss);
            for (uint64_t i = 0; i < batch->count; i++)
                accel_log(run, "three", 3);
            if (batch->number == step->micro_batches - 1)
                accel_log(run, "last_batch_only", 16);
            double mean = loss / (double)batch->count;
            accel_log_mean(run, "mean_before", mean);
            accel_add(run, loss, (double)batch->count);
            accel_log_mean(run, "mean_after", mean);
            accel_log(run, "last_number", (double)batch->number);
            if (batch->number == 1) {
                accel_log_mean(run, "mean_of_one_batch", 4);
                accel_log_mean(run, "mean_of_one_batch", 6);
            }
        }
        accel_log(run, "replaced", 2);
        if (accel_sync(run))
            toy_update(&toy, step);
        if (accel_rank(run) == accel_workers(run) - 1)
            accel_log(run, "last \"rank\"\né", (double)step->number);
        if (step->number == 2)
            accel_log(run, "infinite", INFINITY);
        if ((int64_t)step->number == argument(argv, "stop", 0))
            accel_request(run, ACCEL_REQUEST_STOP);
    }
    accel_log_value(run, "first_weight", toy.weights[0]);
    accel_log_value(run, "seven", 7);
    return toy_close(&toy, run);
}
