/* lm.bin FILE: a small byte-level language model on any text file.
 *
 * Lines differ in length, so each micro-batch is weighted by its tokens, and the mean is the one
 * that a single large batch would give. The file stays on disk, and a thread reads ahead. */
#include <accel.h>
#include <cblas.h>
#include <err.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>

#include "examples/lm/loader.h"
#include "examples/lm/model.h"

/* The last twentieth of the file is held out for the evaluation. */
enum { HELD_OUT_PART = 20 };

static void choose_defaults(accel_run *run) {
    accel_default(run, "training.micro_batch", "8");
    accel_default(run, "training.global_batch", "32");
    accel_default(run, "training.steps", "500");
    accel_default(run, "training.clip_norm", "1");
    accel_default(run, "scheduler.kind", "linear");
    accel_default(run, "scheduler.learning_rate", "1e-2");
    accel_default(run, "scheduler.warmup", "20");
}

static void train(accel_run *run, struct model *model, const struct text *text) {
    struct loader loader;
    loader_start(&loader, text);
    const accel_step *step;
    const accel_batch *batch;
    while ((step = accel_next_step(run))) {
        while ((batch = accel_next_batch(run))) {
            const struct tokens *tokens = loader_take(&loader, run, batch);
            float *gradients[MODEL_TENSORS];
            for (int i = 0; i < MODEL_TENSORS; i++)
                gradients[i] = accel_gradient(model->tensors[i].tensor);
            accel_add(run, model_loss(model, tokens, (float)step->loss_scale, gradients),
                      (double)tokens->count);
        }
        if (!accel_sync(run))
            continue;
        for (int i = 0; i < MODEL_TENSORS; i++)
            weights_update(&model->tensors[i], step);
        accel_share_update(run);
        accel_log(run, "tokens", step->weight);
        if (step->number % 100 == 0 && accel_rank(run) == 0)
            printf("step %" PRIu64 ": %.3f bits per byte\n", step->number, step->loss / M_LN2);
    }
    loader_stop(&loader);
}

static void evaluate(accel_run *run, const struct model *model, const struct text *held_out) {
    const accel_batch *batch;
    struct tokens tokens = {0};
    double totals[2];
    accel_eval_begin(run, held_out->count, 0, 2);
    while ((batch = accel_eval_next(run))) {
        text_read(held_out, batch->indices, batch->count, &tokens);
        accel_eval_add(run, (double[]){model_loss(model, &tokens, 1, NULL), (double)tokens.count});
    }
    if (accel_eval_end(run, totals) == ACCEL_OK && accel_rank(run) == 0)
        printf("done steps=%" PRIu64 " bits_per_byte=%.4f digest=%016" PRIx64 "\n",
               accel_steps_done(run), totals[0] / totals[1] / M_LN2,
               weights_digest(model->tensors, MODEL_TENSORS));
    tokens_free(&tokens);
}

int main(int argc, char **argv) {
    static const char *const names[MODEL_TENSORS] = {"embedding.weight", "hidden.weight",
                                                     "hidden.bias", "output.weight", "output.bias"};
    if (argc != 2 || argv[1][0] == '-')
        errx(2, "usage: lm.bin FILE");
    struct text text = text_open(argv[1]), held_out = text;
    if (text.count < 2)
        errx(2, "%s needs a line to train on and one to evaluate on", argv[1]);
    held_out.count = (text.count + HELD_OUT_PART - 1) / HELD_OUT_PART;
    text.count -= held_out.count;
    held_out.sequences += text.count;
    openblas_set_num_threads(1);

    accel_run *run;
    accel_open(&ACCEL_OPTIONS(.samples = text.count, .flags = ACCEL_OVERWRITES_GRADIENTS |
                                                              ACCEL_ALLOWS_SHARDING |
                                                              ACCEL_ALLOWS_RECOVERY),
               &run);
    choose_defaults(run);
    struct model model;
    model_init(&model, accel_seed(run));
    weights_register_all(model.tensors, MODEL_TENSORS, run, names);
    accel_start(run);

    train(run, &model, &text);
    if (accel_status(run) == ACCEL_OK)
        evaluate(run, &model, &held_out);

    accel_result result = accel_close(run);
    if (result < 0 && result != ACCEL_ERROR_PEER)
        warnx("%s", accel_error());
    model_free(&model);
    text_close(&text);
    return accel_exit_status(result);
}
