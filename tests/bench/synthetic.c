/* A trainer that computes nothing, so that all its time is the runtime's.
 *   floats, tensors, samples, state   sizes; `state` is in floats, and has no gradient
 *   rounds=N   time N exchanges        saves=N   time N saves
 *   deal=1     allows dealing in rounds
 *   recovers=1 allows recovery in place
 *   kill=N     rank 1 dies in step N   sleep_ms=N   in each step */
#include <accel.h>
#include <signal.h>
#include <unistd.h>

#include "tests/bench/timing.h"

struct trainer {
    accel_run *run;
    accel_tensor **parameters;
    size_t tensors, floats;
};

static void accumulate(const struct trainer *trainer) {
    for (const accel_batch *batch; (batch = accel_next_batch(trainer->run));) {
        for (size_t i = 0; i < trainer->tensors; i++)
            fill(accel_gradient(trainer->parameters[i]), trainer->floats, (float)batch->step);
        accel_add(trainer->run, 1, (double)batch->count);
    }
}

/* A round lasts as long as it takes the slowest rank. */
static void report(accel_run *run, const char *name, double *times, size_t count) {
    if (accel_max(run, times, count) == ACCEL_OK && accel_rank(run) == 0)
        printf("%s=%g\n", name, median(times, count));
    free(times);
    accel_request(run, ACCEL_REQUEST_FINISH);
    accel_next_step(run);
}

static void time_exchanges(const struct trainer *trainer, size_t rounds) {
    double *times = zeroed(rounds, sizeof *times);
    for (size_t round = 0; round < rounds && accel_next_step(trainer->run); round++) {
        accumulate(trainer);
        accel_barrier(trainer->run);
        double start = now();
        accel_sync(trainer->run);
        times[round] = now() - start;
    }
    report(trainer->run, "exchange", times, rounds);
}

static void await_checkpoint(accel_run *run) {
    char path[4200];
    snprintf(path, sizeof path, "%s/checkpoints/step-%llu", accel_run_dir(run),
             (unsigned long long)accel_steps_done(run));
    while (accel_status(run) == ACCEL_OK && access(path, F_OK) < 0)
        usleep(10000);
}

/* Saves are minutes apart in a real run, so each waits until all is quiet. */
static void time_saves(const struct trainer *trainer, size_t saves) {
    double *times = zeroed(saves, sizeof *times);
    accel_next_step(trainer->run);
    for (size_t save = 0; save < saves; save++) {
        sleep(1);
        accumulate(trainer);
        accel_sync(trainer->run);
        accel_request(trainer->run, ACCEL_REQUEST_SAVE);
        double start = now();
        accel_next_step(trainer->run);
        times[save] = now() - start;
        await_checkpoint(trainer->run);
    }
    report(trainer->run, "stall", times, saves);
}

static void train(const struct trainer *trainer, size_t fatal_step, size_t sleep_ms) {
    accel_run *run = trainer->run;
    uint64_t resumed = accel_steps_done(run);
    double start = now(), end = start;
    for (const accel_step *step; (step = accel_next_step(run));) {
        if (resumed > 0 && step->number == resumed + 2 && accel_rank(run) == 0)
            printf("recovered=%.6f\n", now());
        if (resumed == 0 && step->number == fatal_step && accel_rank(run) == 1) {
            printf("killed=%.6f\n", now());
            fflush(stdout);
            raise(SIGKILL);
        }
        if (sleep_ms > 0)
            usleep((useconds_t)sleep_ms * 1000);
        accumulate(trainer);
        accel_sync(run);
        end = step->number == step->total_steps ? now() : end;
    }
    if (accel_rank(run) == 0 && accel_steps_done(run) > resumed)
        printf("step=%g\n", (end - start) / (double)(accel_steps_done(run) - resumed));
}

/* Shared pages count in proportion, so the ranks' figures add up. */
static void report_memory(accel_run *run) {
    double kib = 0;
    char line[256];
    FILE *file = fopen("/proc/self/smaps_rollup", "re");
    while (file && fgets(line, sizeof line, file))
        kib += strncmp(line, "Pss:", 4) == 0 ? strtod(line + 4, NULL) : 0;
    if (file)
        fclose(file);
    if (accel_sum(run, &kib, 1) == ACCEL_OK && accel_rank(run) == 0)
        printf("memory=%.0f\n", kib * 1024);
}

int main(int argc, char **argv) {
    (void)argc;
    struct trainer trainer = {.tensors = argument(argv, "tensors", 1),
                              .floats = argument(argv, "floats", 1)};
    size_t state_floats = argument(argv, "state", 1), rounds = argument(argv, "rounds", 0),
           saves = argument(argv, "saves", 0);
    float *weights = ones(trainer.tensors * trainer.floats), *state = ones(state_floats);
    accel_open(&ACCEL_OPTIONS(.samples = argument(argv, "samples", 1 << 20),
                              .flags = ACCEL_OVERWRITES_GRADIENTS |
                                       (argument(argv, "deal", 0) ? ACCEL_ALLOWS_ROUNDS : 0) |
                                       (argument(argv, "recovers", 0) ? ACCEL_ALLOWS_RECOVERY : 0)),
               &trainer.run);
    accel_default(trainer.run, "training.micro_batch", "1");
    accel_default(trainer.run, "training.global_batch", "2");
    trainer.parameters = zeroed(trainer.tensors, sizeof(void *));
    for (size_t i = 0; i < trainer.tensors; i++) {
        char name[32];
        snprintf(name, sizeof name, "w%zu", i);
        trainer.parameters[i] = accel_parameter(
            trainer.run, &ACCEL_TENSOR(.name = name, .data = weights + i * trainer.floats,
                                       .shape = {trainer.floats}));
    }
    accel_state(trainer.run,
                &ACCEL_TENSOR(.name = "state", .data = state, .shape = {state_floats}));
    accel_start(trainer.run);
    if (rounds)
        time_exchanges(&trainer, rounds);
    else if (saves)
        time_saves(&trainer, saves);
    else
        train(&trainer, argument(argv, "kill", 0), argument(argv, "sleep_ms", 0));
    report_memory(trainer.run);
    accel_result result = accel_close(trainer.run);
    if (result < 0 && result != ACCEL_ERROR_PEER)
        warnx("%s", accel_error());
    free(weights);
    free(state);
    free((void *)trainer.parameters);
    return accel_exit_status(result);
}
