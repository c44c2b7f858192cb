/* A trainer whose loss falls with some noise, and which logs values that are hard to plot.
 *
 *   evaluate=K  logs "eval_loss" every K steps, and "test_accuracy" after the loop
 *   awkward=1   logs values that are constant, negative, tiny, huge, nearly equal or not finite
 *   layers=N    logs N values in every step
 *   name=TEXT   logs a value of that name
 *   spike=STEP  has a loss in that one step that is `times` as large, by default 3 times
 *   crash=STEP  repeatable; the last rank writes `words` to stderr and dies there, once
 *   late=1      it does so after the loop */
#include <fcntl.h>
#include <float.h>
#include <math.h>
#include <signal.h>
#include <unistd.h>

#include "tests/workers/toy.h"

static double trend(const accel_step *step) {
    return 0.5 + 2 / (1 + 12 * (double)step->number / (double)step->total_steps);
}

static void crash_once(char **argv, const accel_run *run, const char *name) {
    /* The file tells the next attempt that this crash has happened. */
    if (accel_rank(run) == accel_workers(run) - 1 &&
        open(name, O_WRONLY | O_CREAT | O_EXCL, 0666) >= 0) {
        fprintf(stderr, "%s\n", text_argument(argv, "words", "out of memory"));
        raise(SIGKILL);
    }
}

static void crash_if_due(char **argv, accel_run *run, const accel_step *step) {
    char wanted[32];
    snprintf(wanted, sizeof wanted, "crash=%" PRIu64, step->number);
    for (char **word = argv + 1; *word; word++) {
        if (strcmp(*word, wanted) != 0)
            continue;
        /* A kill during a background save could leave a checkpoint that has no event. A named save
         * waits until that one is committed and reported, and has no event or mark itself. */
        accel_save_as(run, "before-crash");
        crash_once(argv, run, wanted);
    }
}

static void log_awkward(accel_run *run, uint64_t step) {
    double wave = sin((double)step / 5);
    accel_log(run, "constant", 7);
    accel_log(run, "zero", 0);
    accel_log(run, "negative", -300 + 40 * wave);
    accel_log(run, "tiny", 3e-300 * wave);
    accel_log(run, "huge", DBL_MAX * wave);
    accel_log(run, "narrow", -123456789 + wave / 1000);
    accel_log(run, "counter", 1e9 + (double)step);
    accel_log(run, "decades", pow(10, 9 * wave));
    accel_log(run, "gaps", step == 10 ? NAN : step == 20 ? INFINITY : wave);
    accel_log(run, "never_finite", NAN);
}

static void log_values(char **argv, accel_run *run, const accel_step *step) {
    uint64_t every = (uint64_t)argument(argv, "evaluate", 0);
    if (every > 0 && step->number % every == 0)
        accel_log(run, "eval_loss", trend(step) + 0.1);
    if (argument(argv, "awkward", 0))
        log_awkward(run, step->number);
    for (int64_t layer = 0; layer < argument(argv, "layers", 0); layer++) {
        char name[32];
        snprintf(name, sizeof name, "block%" PRId64, layer);
        accel_log(run, name, (double)layer + trend(step));
    }
    if (text_argument(argv, "name", NULL))
        accel_log(run, text_argument(argv, "name", NULL), 1 / trend(step));
}

int main(int argc, char **argv) {
    (void)argc;
    accel_run *run = NULL;
    accel_open(&ACCEL_OPTIONS(.samples = 1000), &run);
    struct toy toy = toy_register(run, 4);
    accel_start(run);
    for (const accel_step *step; (step = accel_next_step(run));) {
        crash_if_due(argv, run, step);
        bool spikes = (int64_t)step->number == argument(argv, "spike", 0);
        double height = trend(step) * (spikes ? (double)argument(argv, "times", 3) : 1);
        for (const accel_batch *batch; (batch = accel_next_batch(run));) {
            double noise = (double)(batch->seed % 1000) / 5000, count = (double)batch->count;
            toy_backward(&toy, batch);
            accel_add(run, height * (0.9 + noise) * count, count);
        }
        if (accel_sync(run))
            toy_update(&toy, step);
        log_values(argv, run, step);
    }
    if (argument(argv, "late", 0))
        crash_once(argv, run, "late");
    if (argument(argv, "evaluate", 0) && accel_status(run) == ACCEL_OK)
        accel_log_value(run, "test_accuracy", 0.875);
    return toy_close(&toy, run);
}
