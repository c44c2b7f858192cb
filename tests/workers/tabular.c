/* A trainer whose gradients come from a table, so that a test knows every value. It records what
 * the runtime gives it in trace-RANK.jsonl and means-RANK.f32. tests/e2e/tabular.py drives it.
 *
 * table.f32 has a row per sample: weight, loss, then the gradients of "dense" and of "rare". The
 * second is asked for only by a micro-batch that has a value for it. */
#include <math.h>

#include "tests/workers/toy.h"

enum { WEIGHT, LOSS, FIRST_GRADIENT };
enum { DENSE, RARE, PARAMETERS };

struct parameter {
    size_t column, count;
    float *values;
    void *own;
    accel_tensor *tensor;
};

struct trainer {
    accel_run *run;
    char **argv;
    float *table;
    size_t rows, columns;
    accel_type type;
    bool overwrites, stream;
    struct parameter parameters[PARAMETERS];
    FILE *trace, *means;
};

static void *checked(void *pointer) {
    if (!pointer)
        abort();
    return pointer;
}

/* Truncates, and flushes what f16 has no normal number for. */
static uint16_t narrow(float value, accel_type type) {
    uint32_t bits = 0;
    memcpy(&bits, &value, sizeof bits);
    uint32_t sign = bits >> 16 & 0x8000, size = bits & 0x7FFFFFFF;
    if (type == ACCEL_BF16)
        return (uint16_t)(bits >> 16);
    if (fabsf(value) < 0x1p-14F)
        return (uint16_t)sign;
    return (uint16_t)(sign | (fabsf(value) < 65536 ? (size >> 13) - (112 << 10) : 0x7C00));
}

static const float *row(const struct trainer *trainer, uint64_t index) {
    return trainer->table + index % trainer->rows * trainer->columns;
}

static float column_sum(const struct trainer *trainer, const accel_batch *batch, size_t column) {
    float sum = 0;
    for (uint64_t i = 0; i < batch->count; i++)
        sum += row(trainer, batch->indices[i])[column];
    return sum;
}

static void backward(const struct trainer *trainer, const struct parameter *parameter,
                     const accel_batch *batch, float scale) {
    void *buffer = parameter->own ? parameter->own : accel_gradient(parameter->tensor);
    for (size_t i = 0; i < parameter->count; i++) {
        float value = scale * column_sum(trainer, batch, parameter->column + i);
        if (trainer->type != ACCEL_F32) {
            uint16_t *half = (uint16_t *)buffer + i;
            if (!trainer->overwrites && *half != 0)
                abort();
            *half = narrow(value, trainer->type);
        } else {
            float *single = (float *)buffer + i;
            *single = trainer->overwrites ? value : *single + value;
        }
    }
}

static void trace_batch(const struct trainer *trainer, const char *event,
                        const accel_batch *batch) {
    fprintf(trainer->trace,
            "{\"event\":\"%s\",\"step\":%" PRIu64 ",\"epoch\":%" PRIu64 ",\"number\":%" PRIu64
            ",\"seed\":%" PRIu64 ",\"indices\":[",
            event, batch->step, batch->epoch, batch->number, batch->seed);
    for (uint64_t i = 0; i < batch->count; i++)
        fprintf(trainer->trace, "%s%" PRIu64, i ? "," : "", batch->indices[i]);
    fputs("]}\n", trainer->trace);
}

static void peek(const struct trainer *trainer) {
    int64_t ahead = argument(trainer->argv, "peek", -1);
    if (ahead < 0)
        return;
    const accel_batch *batch = accel_peek(trainer->run, (uint64_t)ahead);
    if (batch)
        trace_batch(trainer, "peek", batch);
    else
        fputs("{\"event\":\"peek\"}\n", trainer->trace);
}

static void take_batch(const struct trainer *trainer, accel_batch batch, float scale) {
    if (trainer->stream && batch.indices[batch.count - 1] >= trainer->rows) {
        batch.count = batch.indices[0] < trainer->rows ? trainer->rows - batch.indices[0] : 0;
        accel_end_of_stream(trainer->run, batch.count);
    }
    trace_batch(trainer, "batch", &batch);
    peek(trainer);
    const struct parameter *dense = &trainer->parameters[DENSE], *rare = &trainer->parameters[RARE];
    if (batch.count > 0) {
        backward(trainer, dense, &batch, scale);
        if (rare->count > 0 && (rare->own || column_sum(trainer, &batch, rare->column) != 0))
            backward(trainer, rare, &batch, scale);
    }
    accel_add(trainer->run, column_sum(trainer, &batch, LOSS), column_sum(trainer, &batch, WEIGHT));
}

static void finish_step(const struct trainer *trainer, const accel_step *step, bool applied) {
    const struct parameter *dense = &trainer->parameters[DENSE];
    for (uint32_t group = 0; group < PARAMETERS; group++) {
        const struct parameter *parameter = &trainer->parameters[group];
        const float *mean = accel_mean_gradient(parameter->tensor);
        fwrite(mean, sizeof *mean, parameter->count, trainer->means);
        for (size_t i = 0; applied && i < parameter->count; i++)
            parameter->values[i] -= (float)accel_learning_rate(trainer->run, group) * mean[i];
    }
    uint32_t own_bits = 0;
    if (dense->own)
        memcpy(&own_bits, dense->own, trainer->type == ACCEL_F32 ? 4 : 2);
    fprintf(trainer->trace,
            "{\"event\":\"end\",\"step\":%" PRIu64 ",\"update\":%" PRIu64 ",\"applied\":%d,"
            "\"ends_epoch\":%d,\"scale\":%.17g,\"rates\":[%.17g,%.17g],\"has_rare\":%d,"
            "\"own_bits\":%u}\n",
            step->number, step->update, applied, step->ends_epoch, step->loss_scale,
            accel_learning_rate(trainer->run, DENSE), accel_learning_rate(trainer->run, RARE),
            accel_has_gradient(trainer->parameters[RARE].tensor), own_bits);
}

static void train(const struct trainer *trainer) {
    accel_run *run = trainer->run;
    peek(trainer);
    for (const accel_step *step; (step = accel_next_step(run));) {
        fprintf(trainer->trace, "{\"event\":\"begin\",\"step\":%" PRIu64 "}\n", step->number);
        peek(trainer);
        for (const accel_batch *batch; (batch = accel_next_batch(run));)
            take_batch(trainer, *batch, (float)step->loss_scale);
        if (step->skipped)
            peek(trainer);
        bool applied = accel_sync(run);
        if (accel_status(run) < 0)
            return;
        finish_step(trainer, step, applied);
        peek(trainer);
        /* The last rank asks, since rank 0 is special in other ways. */
        if (accel_rank(run) == accel_workers(run) - 1 &&
            (int64_t)step->number == argument(trainer->argv, "at", 0))
            accel_request(
                run, (accel_request_kind)argument(trainer->argv, "request", ACCEL_REQUEST_STOP));
    }
}

static double staircase(void *context, uint64_t tick, uint64_t total) {
    return *(const double *)context * (double)(total - tick + tick % 2) / (double)total;
}

static void add_parameter(struct trainer *trainer, uint32_t group, size_t column, size_t count) {
    struct parameter *parameter = &trainer->parameters[group];
    *parameter = (struct parameter){column, count, checked(calloc(count + 1, 4)), NULL, NULL};
    if (argument(trainer->argv, "own", 0))
        parameter->own = checked(calloc(count + 1, 4));
    parameter->tensor = accel_parameter(
        trainer->run,
        &ACCEL_TENSOR(.name = group == DENSE ? "dense" : "rare", .data = parameter->values,
                      .shape = {count}, .dimensions = 1, .group = group,
                      .gradient_type = trainer->type, .gradient = parameter->own));
}

static FILE *open_record(const accel_run *run, const char *name, const char *extension) {
    char path[64];
    snprintf(path, sizeof path, "%s-%d.%s", name, accel_rank(run), extension);
    return checked(fopen(path, "w"));
}

int main(int argc, char **argv) {
    (void)argc;
    size_t dense = (size_t)argument(argv, "dense", 1), rare = (size_t)argument(argv, "rare", 0);
    struct trainer trainer = {.argv = argv,
                              .rows = (size_t)argument(argv, "rows", 1),
                              .columns = FIRST_GRADIENT + dense + rare,
                              .type = (accel_type)argument(argv, "type", ACCEL_F32),
                              .overwrites = argument(argv, "overwrites", 0),
                              .stream = argument(argv, "stream", 0)};
    trainer.table = checked(calloc(trainer.rows * trainer.columns + 1, sizeof(float)));
    FILE *file = checked(fopen("table.f32", "r"));
    if (fread(trainer.table, trainer.columns * sizeof(float), trainer.rows, file) != trainer.rows)
        abort();
    fclose(file);

    double height = (double)argument(argv, "height", 1);
    uint64_t samples = (uint64_t)argument(argv, "samples", (int64_t)trainer.rows);
    accel_open(&ACCEL_OPTIONS(.samples = trainer.stream ? ACCEL_STREAM : samples,
                              .schedule = text_argument(argv, "height", NULL) ? staircase : NULL,
                              .schedule_context = &height,
                              .flags = (trainer.overwrites ? ACCEL_OVERWRITES_GRADIENTS : 0) |
                                       (argument(argv, "rounds", 0) ? ACCEL_ALLOWS_ROUNDS : 0)),
               &trainer.run);
    add_parameter(&trainer, DENSE, FIRST_GRADIENT, dense);
    add_parameter(&trainer, RARE, FIRST_GRADIENT + dense, rare);
    accel_group_factor(trainer.run, RARE, 0.25);
    trainer.trace = open_record(trainer.run, "trace", "jsonl");
    trainer.means = open_record(trainer.run, "means", "f32");
    accel_start(trainer.run);
    train(&trainer);

    fclose(trainer.trace);
    fclose(trainer.means);
    accel_result result = accel_close(trainer.run);
    printf("result %d%s%s\n", (int)result, result < 0 ? ": " : "", result < 0 ? accel_error() : "");
    for (size_t i = 0; i < PARAMETERS; i++) {
        free(trainer.parameters[i].values);
        free(trainer.parameters[i].own);
    }
    free(trainer.table);
    return accel_exit_status(result);
}
