/* train.bin: a small network on Fashion-MNIST, and the tutorial for accel.h.
 *
 * Nothing here depends on how many workers there are, or on whether the run is being resumed. And
 * no call's result needs a check: the first error ends the loops, and accel_close returns it. */
#include <accel.h>
#include <cblas.h>
#include <inttypes.h>
#include <stdio.h>

#include "examples/common/support.h"
#include "examples/mnist/network.h"
#include "examples/mnist/recipe.h"

static void train(accel_run *run, struct network *network, const struct dataset *data) {
    const accel_step *step;
    const accel_batch *batch;
    while ((step = accel_next_step(run))) {       /* saves and stops happen in here */
        while ((batch = accel_next_batch(run))) { /* this worker's share of the step */
            network_load(network, data, batch);
            accel_data_ready(run); /* only so that the time is reported rightly */
            float *gradients[TENSORS];
            for (int i = 0; i < TENSORS; i++)
                gradients[i] = accel_gradient(network->tensors[i].tensor);
            double loss =
                network_backward(network, data, batch, (float)step->loss_scale, gradients);
            accel_add(run, loss, (double)batch->count);
        }
        if (!accel_sync(run)) /* forms the mean gradient over all workers */
            continue;
        for (int i = 0; i < TENSORS; i++)
            weights_update(&network->tensors[i], step);
        accel_share_update(run); /* under training.shard, each has updated only what it owns */
        if (step->ends_epoch && accel_rank(run) == 0)
            printf("epoch %" PRIu64 ": step %" PRIu64 " of %" PRIu64 ", loss %.4f\n", step->epoch,
                   step->number, step->total_steps, step->loss);
    }
}

static void evaluate(accel_run *run, struct network *network, const struct dataset *data) {
    const accel_batch *batch;
    double right = 0;
    accel_eval_begin(run, data->count, 0, 1);
    while ((batch = accel_eval_next(run)))
        accel_eval_add(run, &(double){network_score(network, data, batch)});
    if (accel_eval_end(run, &right) == ACCEL_OK && accel_rank(run) == 0)
        printf("done steps=%" PRIu64 " accuracy=%.4f digest=%016" PRIx64 "\n",
               accel_steps_done(run), right / (double)data->count,
               weights_digest(network->tensors, TENSORS));
}

int main(int argc, char **argv) {
    struct arguments arguments = read_arguments(argc, argv);
    struct dataset training = dataset_load(arguments.data, "train", arguments.samples);
    struct dataset test = dataset_load(arguments.data, "t10k", 0);
    openblas_set_num_threads(1); /* the bits of a product depend on the threads that share it */

    accel_run *run;
    accel_open(&ACCEL_OPTIONS(.samples = training.count, .flags = ACCEL_OVERWRITES_GRADIENTS |
                                                                  ACCEL_ALLOWS_SHARDING |
                                                                  ACCEL_ALLOWS_RECOVERY),
               &run);
    choose_defaults(run); /* calls of accel_default, in recipe.c */
    struct network network;
    network_init(&network, arguments.hidden, accel_seed(run));
    weights_register_all(network.tensors, TENSORS, run, tensor_names);
    accel_start(run); /* loads the newest checkpoint, if there is one */

    train(run, &network, &training);
    if (accel_status(run) == ACCEL_OK) /* finished, rather than stopped or failed */
        evaluate(run, &network, &test);

    accel_result result = accel_close(run);
    if (result < 0 && result != ACCEL_ERROR_PEER)
        warnx("%s", accel_error());
    network_free(&network);
    dataset_free(&training);
    dataset_free(&test);
    return accel_exit_status(result);
}
