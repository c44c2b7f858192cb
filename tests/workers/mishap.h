/* The toy trainer with a script, for the tests of saving, rescue and signals.
 *
 *   at=POINT:RANK:STEP:ACTION  repeatable; RANK and STEP may be *. Each acts once on a rank,
 *                              whatever restarts follow, and leaves the file ACTION-RANK-STEP.
 *     POINT   open (before it), compute, sync (before it), update (half applied),
 *             boundary (after the update), hook, evaluation, or save (in the callback of a state
 *             of bytes); in a replacement also start (before accel_start) and adopt (as those
 *             bytes arrive)
 *     ACTION  kill, crash, meddle (changes a weight), spoil (makes one infinite), stop, finish,
 *             flip (see flaws.h, which has more arguments), hold (until the file go-STEP
 *             exists), or crawl (from then on, a micro-batch takes 10 ms)
 *   state=KIND    also registers "extra": bytes, worker_bytes, worker, forward, misshapen or
 *                 optional
 *   late=1        registers state of each worker's own after the second update
 *   give_up=STEP  leaves that step before its sync
 *   barrier=STEP  calls accel_barrier in the middle of that step's update
 *   load=MS       a micro-batch takes so long to load: on rank slow=RANK, or on all
 *   compute=MS    and so long to compute
 *   hooks=1       has hooks, which log a value and leave the file "hooked-RANK-STEP"
 *   best=K        which also save every K-th step as "best"
 *   export=1      after the loop rank 0 changes a weight, and all save as "export"
 *   handlers=1    has its own handler for INT, TERM and USR1
 *   log=1         logs a value in each micro-batch, and one after each update
 *   rounds=1      allows dealing in rounds
 *   recovers=1    allows recovery in place; a replacement's STEP is 0 until its first
 *   evaluate=K    evaluates after every K-th update, and logs the result
 *   sum=STEP      calls accel_sum after each update from that step on; 0: before the loop too
 *   poison=STEP   crashes whichever worker computes that step's last micro-batch, every time
 *   pieces=N      and the other arguments of pieces.h; it allows sharding
 *   trace=1       appends "KEEPER_PID STEP" to the file "trace" for each step that it finishes */
#pragma once

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

#include "tests/workers/flaws.h"

struct mishap {
    char **argv;
    accel_run *run;
    struct toy toy;
    struct pieces pieces;
    uint64_t step;
    bool crawling;
    /* A history that feeds the weights, so that losing it shows in the digest. */
    uint8_t extra[8];
    uint64_t extra_bytes;
};

static inline bool mishap_matches(const char *pattern, uint64_t number) {
    return *pattern == '*' || strtoull(pattern, NULL, 10) == number;
}

static inline void mishap_act(struct mishap *mishap, const char *action) {
    char name[64];
    snprintf(name, sizeof name, "%s-%d-%" PRIu64, action, accel_rank(mishap->run), mishap->step);
    int fd = open(name, O_WRONLY | O_CREAT | O_EXCL, 0666);
    if (fd < 0)
        return;
    close(fd);
    if (strcmp(action, "kill") == 0)
        raise(SIGKILL);
    if (strcmp(action, "crash") == 0)
        raise(SIGSEGV);
    if (strcmp(action, "meddle") == 0 && mishap->toy.weights)
        mishap->toy.weights[0] += 1;
    if (strcmp(action, "spoil") == 0 && mishap->toy.weights)
        mishap->toy.weights[0] = INFINITY;
    if (strcmp(action, "flip") == 0 && mishap->toy.weights)
        flaws_flip(&mishap->pieces, &mishap->toy);
    if (strcmp(action, "stop") == 0)
        accel_request(mishap->run, ACCEL_REQUEST_STOP);
    if (strcmp(action, "finish") == 0)
        accel_request(mishap->run, ACCEL_REQUEST_FINISH);
    mishap->crawling |= strcmp(action, "crawl") == 0;
    snprintf(name, sizeof name, "go-%" PRIu64, mishap->step);
    while (strcmp(action, "hold") == 0 && access(name, F_OK) < 0)
        usleep(1000);
}

static inline void mishap_reach(struct mishap *mishap, const char *here) {
    char point[16], rank[16], step[16], action[16];
    for (char **word = mishap->argv + 1; *word; word++)
        if (sscanf(*word, "at=%15[^:]:%15[^:]:%15[^:]:%15s", point, rank, step, action) == 4 &&
            strcmp(point, here) == 0 && mishap_matches(rank, (uint64_t)accel_rank(mishap->run)) &&
            mishap_matches(step, mishap->step))
            mishap_act(mishap, action);
}

static inline bool mishap_save(void *context, const void **data, uint64_t *bytes) {
    struct mishap *mishap = context;
    mishap_reach(mishap, "save");
    *data = mishap->extra;
    *bytes = mishap->extra_bytes;
    return true;
}

static inline bool mishap_load(void *context, const void *data, uint64_t bytes) {
    struct mishap *mishap = context;
    if (getenv("ACCEL_REPLACEMENT"))
        mishap_reach(mishap, "adopt");
    if (bytes > 0)
        memcpy(mishap->extra, data, bytes);
    mishap->extra_bytes = bytes;
    return true;
}

static inline void mishap_register(struct mishap *mishap, const char *kind) {
    accel_scope scope = strstr(kind, "worker") ? ACCEL_PER_WORKER : ACCEL_REPLICATED;
    if (strstr(kind, "bytes")) {
        accel_state_bytes(mishap->run,
                          &ACCEL_BYTES(.name = "extra", .save = mishap_save, .load = mishap_load,
                                       .context = mishap, .scope = scope));
        return;
    }
    uint64_t rows = strcmp(kind, "misshapen") == 0 ? 2 : 1;
    accel_state(mishap->run,
                &ACCEL_TENSOR(.name = "extra", .data = mishap->extra, .type = ACCEL_U8,
                              .shape = {rows, sizeof mishap->extra / rows}, .scope = scope,
                              .flags = (strcmp(kind, "forward") ? 0 : ACCEL_CHANGES_IN_FORWARD) |
                                       (strcmp(kind, "optional") ? 0 : ACCEL_OPTIONAL)));
}

static inline void mishap_adopt(void *mishap, const accel_tensor_spec *saved) {
    (void)saved;
    mishap_register(mishap, "worker");
}

/* As bytes, the state has a length from 0 to 7 that changes with the step and the owner. */
static inline void mishap_advance_extra(struct mishap *mishap, const char *kind) {
    uint64_t owner = strstr(kind, "worker") ? (uint64_t)accel_rank(mishap->run) : 0;
    uint64_t before = 0;
    memcpy(&before, mishap->extra, strstr(kind, "bytes") ? mishap->extra_bytes : sizeof before);
    before += owner + mishap->step;
    uint64_t history = random_next(&before);
    memcpy(mishap->extra, &history, sizeof history);
    mishap->extra_bytes = mishap->step * (owner + 1) % sizeof mishap->extra;
    double nudge = (double)(history % 1000) / 1000;
    if (strstr(kind, "worker"))
        accel_sum(mishap->run, &nudge, 1);
    mishap->toy.weights[0] += (float)nudge;
}

static inline void mishap_update(struct mishap *mishap, const accel_step *step) {
    /* While this is in place, a save of the weights would spoil the digest. */
    float first = mishap->toy.weights[0];
    mishap->toy.weights[0] = 1e6F;
    mishap_reach(mishap, "update");
    if (argument(mishap->argv, "barrier", 0) == (int64_t)step->number &&
        accel_barrier(mishap->run) < 0)
        return;
    mishap->toy.weights[0] = first;
    pieces_update(&mishap->pieces, step);
    flaws_after_update(&mishap->pieces, step);
}

static inline void mishap_take(const struct mishap *mishap, const char *name) {
    if (argument(mishap->argv, name, 0) > 0)
        usleep(1000 * (useconds_t)argument(mishap->argv, name, 0));
}

static inline void mishap_evaluate(struct mishap *mishap) {
    accel_run *run = mishap->run;
    double total = 0;
    accel_eval_begin(run, 23, 2, 1);
    for (const accel_batch *batch; (batch = accel_eval_next(run));) {
        mishap_reach(mishap, "evaluation");
        accel_eval_add(run, &(double){mishap->toy.weights[batch->number] / (double)batch->count});
    }
    if (accel_eval_end(run, &total) == ACCEL_OK)
        accel_log(run, "evaluation", total);
}

/* Its result does not depend on the workers, unless one of them is left out. */
static inline void mishap_sum(struct mishap *mishap) {
    double ranks = 1;
    if (accel_sum(mishap->run, &ranks, 1) == ACCEL_OK && ranks != accel_workers(mishap->run))
        mishap->toy.weights[0] += 1;
}

static inline void mishap_step(struct mishap *mishap, const accel_step *step, const char *kind) {
    accel_run *run = mishap->run;
    bool logging = argument(mishap->argv, "log", 0);
    mishap->step = step->number;
    for (const accel_batch *batch; (batch = accel_next_batch(run));) {
        if (argument(mishap->argv, "slow", accel_rank(run)) == accel_rank(run))
            mishap_take(mishap, "load");
        accel_data_ready(run);
        mishap_take(mishap, "compute");
        mishap_reach(mishap, "compute");
        if (argument(mishap->argv, "poison", 0) == (int64_t)step->number &&
            batch->number + 1 == step->micro_batches)
            raise(SIGSEGV);
        if (mishap->crawling)
            usleep(10000);
        if (logging)
            accel_log(run, "index", (double)batch->indices[0] / 7);
        double loss = pieces_backward(&mishap->pieces, batch);
        flaws_after_backward(&mishap->pieces, batch);
        accel_add(run, loss, (double)batch->count);
    }
    mishap_reach(mishap, "sync");
    if (argument(mishap->argv, "give_up", 0) == (int64_t)step->number || !accel_sync(run))
        return;
    mishap_update(mishap, step);
    if (argument(mishap->argv, "late", 0) && step->number == 2)
        mishap_register(mishap, "worker");
    if (kind)
        mishap_advance_extra(mishap, kind);
    if (logging)
        accel_log(run, "weight", mishap->toy.weights[0]);
    uint64_t every = (uint64_t)argument(mishap->argv, "evaluate", 0);
    if (every > 0 && step->number % every == 0)
        mishap_evaluate(mishap);
    if ((int64_t)step->number >= argument(mishap->argv, "sum", INT64_MAX))
        mishap_sum(mishap);
    mishap_reach(mishap, "boundary");
}

static inline void mishap_hooks(struct mishap *mishap) {
    accel_run *run = mishap->run;
    const accel_step *step = argument(mishap->argv, "hooks", 0) ? accel_hooks_begin(run) : NULL;
    if (!step)
        return;
    mishap->step = step->number;
    mishap_reach(mishap, "hook");
    uint64_t every = (uint64_t)argument(mishap->argv, "best", 0);
    if (every > 0 && step->number % every == 0 && !accel_save_as(run, "best"))
        printf("not saved: %s\n", accel_error());
    accel_log(run, "hook",
              step->loss + step->gradient_norm + step->learning_rate + step->weight +
                  (double)(step->samples + step->update + step->epoch + step->ends_epoch +
                           step->total_steps));
    char name[64];
    snprintf(name, sizeof name, "hooked-%d-%" PRIu64, accel_rank(run), step->number);
    close(open(name, O_WRONLY | O_CREAT, 0666));
    accel_hooks_end(run);
}

static inline void mishap_on_signal(int signal) {
    static const char text[] = "own handler\n";
    (void)signal;
    if (write(STDOUT_FILENO, text, sizeof text - 1) < 0)
        _exit(1);
}

/* `on_start` may be NULL. */
static inline int mishap_main(char **argv, void (*on_start)(const accel_run *)) {
    struct mishap mishap = {.argv = argv};
    static const int handled[] = {SIGINT, SIGTERM, SIGUSR1};
    for (size_t i = 0; i < 3 && argument(argv, "handlers", 0); i++)
        sigaction(handled[i], &(struct sigaction){.sa_handler = mishap_on_signal}, NULL);
    mishap_reach(&mishap, "open");
    accel_open(&ACCEL_OPTIONS(.samples = (uint64_t)argument(argv, "samples", 100),
                              .adopt = argument(argv, "late", 0) ? mishap_adopt : NULL,
                              .adopt_context = &mishap,
                              .flags = (argument(argv, "rounds", 0) ? ACCEL_ALLOWS_ROUNDS : 0) |
                                       (argument(argv, "recovers", 0) ? ACCEL_ALLOWS_RECOVERY : 0) |
                                       (argument(argv, "pieces", 0) ? ACCEL_ALLOWS_SHARDING : 0)),
               &mishap.run);
    accel_run *run = mishap.run;
    mishap.toy = pieces_register(&mishap.pieces, run, argv);
    const char *kind = text_argument(argv, "state", NULL);
    if (kind)
        mishap_register(&mishap, kind);
    int trace =
        argument(argv, "trace", 0) ? open("trace", O_WRONLY | O_CREAT | O_APPEND, 0666) : -1;
    if (argument(argv, "sum", 1) == 0)
        mishap_sum(&mishap);
    if (getenv("ACCEL_REPLACEMENT"))
        mishap_reach(&mishap, "start");
    flaws_before_start(&mishap.pieces);
    if (accel_start(run) == ACCEL_OK && on_start)
        on_start(run);

    mishap_hooks(&mishap);
    for (const accel_step *step; (step = accel_next_step(run));) {
        mishap_step(&mishap, step, kind);
        mishap_hooks(&mishap);
        if (trace >= 0 && accel_status(run) == ACCEL_OK)
            dprintf(trace, "%9d %9" PRIu64 "\n", (int)getppid(), step->number);
    }
    if (argument(argv, "export", 0) && accel_status(run) == ACCEL_OK) {
        mishap.toy.weights[0] += (float)(accel_rank(run) == 0);
        accel_save_as(run, "export");
    }
    if (accel_status(run) == ACCEL_STOPPED) {
        printf("stopped at step %" PRIu64 "\n", accel_steps_done(run));
        fflush(stdout);
    }
    pieces_free(&mishap.pieces);
    return toy_close(&mishap.toy, run);
}
