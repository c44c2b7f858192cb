/* train-cuda.bin: train.bin's network on cuBLAS. For accel, all that differs is accel_gpu and
 * ACCEL_CUDA. All work goes on the default stream, and so does the runtime's. */
#include <accel.h>
#include <cublas_v2.h>
#include <err.h>
#include <inttypes.h>
#include <stdio.h>

#include <string>
#include <vector>

extern "C" {
#include "examples/mnist/network.h"
#include "examples/mnist/recipe.h"
}
#include "examples/cuda/kernels.cuh"

static void check(cudaError_t result) {
    if (result != cudaSuccess)
        errx(1, "CUDA: %s", cudaGetErrorString(result));
}

/* A copy of `values`, or zeros. It lasts until the program ends. */
template <typename T> static T *on_gpu(size_t count, const T *values = nullptr) {
    void *memory = nullptr;
    check(cudaMalloc(&memory, count * sizeof(T)));
    check(values ? cudaMemcpy(memory, values, count * sizeof(T), cudaMemcpyHostToDevice)
                 : cudaMemset(memory, 0, count * sizeof(T)));
    return (T *)memory;
}

/* With a thread for each index below `size`. */
template <typename... Parameters, typename... Arguments>
static void launch(void (*kernel)(size_t, Parameters...), size_t size, Arguments... arguments) {
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3((unsigned)((size + 255) / 256));
    config.blockDim = dim3(256);
    check(cudaLaunchKernelEx(&config, kernel, size, arguments...));
}

struct model {
    cublasHandle_t blas;
    weights tensors[TENSORS];
    size_t width;
    /* For one micro-batch: */
    uint64_t *indices;
    float *input, *hidden, *d_hidden, *logits;
    float2 *results;
};

/* out[rows, columns] = a * b, all row-major, where a or b may be stored transposed. */
static void multiply(const model &m, float *out, const float *a, bool turn_a, const float *b,
                     bool turn_b, size_t rows, size_t columns, size_t inner) {
    const float one = 1, zero = 0;
    if (cublasSgemm(m.blas, turn_b ? CUBLAS_OP_T : CUBLAS_OP_N, turn_a ? CUBLAS_OP_T : CUBLAS_OP_N,
                    (int)columns, (int)rows, (int)inner, &one, b, (int)(turn_b ? inner : columns),
                    a, (int)(turn_a ? rows : inner), &zero, out,
                    (int)columns) != CUBLAS_STATUS_SUCCESS)
        errx(1, "cuBLAS could not multiply");
}

/* Returns the batch's summed loss, and how many it classifies rightly. */
static double2 forward(model &m, const dataset &data, const accel_batch *batch, bool dropout,
                       float scale) {
    size_t count = batch->count;
    check(cudaMemcpy(m.indices, batch->indices, count * sizeof(uint64_t), cudaMemcpyHostToDevice));
    launch(gather_images, count * PIXELS, m.input, data.pixels, m.indices);
    multiply(m, m.hidden, m.input, false, m.tensors[FC1_WEIGHT].values, true, count, m.width,
             PIXELS);
    launch(activate, count * m.width, m.hidden, m.tensors[FC1_BIAS].values, m.width, dropout,
           batch->seed);
    multiply(m, m.logits, m.hidden, false, m.tensors[FC2_WEIGHT].values, true, count, CLASSES,
             m.width);
    launch(score, count, m.logits, m.tensors[FC2_BIAS].values, data.labels, m.indices, scale,
           m.results);
    std::vector<float2> results(count);
    check(cudaMemcpy(results.data(), m.results, count * sizeof(float2), cudaMemcpyDeviceToHost));
    double2 totals = {0, 0};
    for (float2 result : results)
        totals = {totals.x + result.x, totals.y + result.y};
    return totals;
}

static void backward(model &m, size_t count) {
    auto gradient = [&](int which) { return (float *)accel_gradient(m.tensors[which].tensor); };
    multiply(m, gradient(FC2_WEIGHT), m.logits, true, m.hidden, false, CLASSES, m.width, count);
    launch(sum_columns, CLASSES, gradient(FC2_BIAS), m.logits, count);
    multiply(m, m.d_hidden, m.logits, false, m.tensors[FC2_WEIGHT].values, false, count, m.width,
             CLASSES);
    launch(pass_back, count * m.width, m.d_hidden, m.hidden);
    multiply(m, gradient(FC1_WEIGHT), m.d_hidden, true, m.input, false, m.width, PIXELS, count);
    launch(sum_columns, m.width, gradient(FC1_BIAS), m.d_hidden, count);
}

static void train(accel_run *run, model &m, const dataset &data) {
    while (const accel_step *step = accel_next_step(run)) {
        while (const accel_batch *batch = accel_next_batch(run)) {
            double loss = forward(m, data, batch, true, (float)step->loss_scale).x;
            backward(m, batch->count);
            accel_add(run, loss, (double)batch->count);
        }
        if (!accel_sync(run))
            continue;
        double rate = step->learning_rate, update = (double)step->update;
        for (weights &w : m.tensors)
            if (accel_owns(w.tensor))
                launch(adamw, w.count, w.values, w.mean, w.variance, accel_mean_gradient(w.tensor),
                       (float)(1 - rate * WEIGHT_DECAY), (float)(rate / (1 - pow(BETA1, update))),
                       (float)(1 / sqrt(1 - pow(BETA2, update))));
        accel_share_update(run);
    }
}

static void evaluate(accel_run *run, model &m, const dataset &data, network &host) {
    double right = 0;
    accel_eval_begin(run, data.count, 0, 1);
    while (const accel_batch *batch = accel_eval_next(run)) {
        double2 totals = forward(m, data, batch, false, 1);
        accel_eval_add(run, &totals.y);
    }
    if (accel_eval_end(run, &right) != ACCEL_OK || accel_rank(run) != 0)
        return;
    for (int i = 0; i < TENSORS; i++)
        check(cudaMemcpy(host.tensors[i].values, m.tensors[i].values,
                         m.tensors[i].count * sizeof(float), cudaMemcpyDeviceToHost));
    printf("done steps=%" PRIu64 " accuracy=%.4f digest=%016" PRIx64 "\n", accel_steps_done(run),
           right / (double)data.count, weights_digest(host.tensors, TENSORS));
}

static dataset load_onto_gpu(const char *folder, const char *part, size_t wanted) {
    dataset host = dataset_load(folder, part, wanted);
    dataset data = {host.count, on_gpu(host.count * PIXELS, host.pixels),
                    on_gpu(host.count, host.labels)};
    dataset_free(&host);
    return data;
}

static model start_model(accel_run *run, const network &host) {
    model m = {};
    if (cublasCreate(&m.blas) != CUBLAS_STATUS_SUCCESS)
        errx(1, "cuBLAS could not start");
    for (int i = 0; i < TENSORS; i++) {
        weights &w = m.tensors[i] = host.tensors[i];
        w.values = on_gpu(w.count, w.values);
        w.device = ACCEL_CUDA;
        weights_register(&w, run, tensor_names[i]);
    }
    for (weights &w : m.tensors)
        if (accel_owns(w.tensor))
            weights_register_state(&w, on_gpu<float>(w.count), on_gpu<float>(w.count));
    const char *micro_batch = accel_setting(run, "training.micro_batch");
    size_t count = micro_batch ? std::stoul(micro_batch) : 1;
    m.width = host.width;
    m.indices = on_gpu<uint64_t>(count);
    m.input = on_gpu<float>(count * PIXELS);
    m.hidden = on_gpu<float>(count * m.width);
    m.d_hidden = on_gpu<float>(count * m.width);
    m.logits = on_gpu<float>(count * CLASSES);
    m.results = on_gpu<float2>(count);
    return m;
}

int main(int argc, char **argv) {
    arguments given = read_arguments(argc, argv);
    int gpu = accel_gpu();
    if (gpu < 0)
        errx(2, "%s", accel_error());
    check(cudaSetDevice(gpu));
    dataset training = load_onto_gpu(given.data, "train", given.samples);
    dataset test = load_onto_gpu(given.data, "t10k", 0);

    accel_run *run;
    accel_open(&ACCEL_OPTIONS(.samples = training.count, .flags = ACCEL_OVERWRITES_GRADIENTS |
                                                                  ACCEL_ALLOWS_SHARDING |
                                                                  ACCEL_ALLOWS_RECOVERY),
               &run);
    choose_defaults(run);
    network host;
    network_init(&host, given.hidden, accel_seed(run));
    model m = start_model(run, host);
    accel_start(run);

    train(run, m, training);
    if (accel_status(run) == ACCEL_OK)
        evaluate(run, m, test, host);

    accel_result result = accel_close(run);
    if (result < 0 && result != ACCEL_ERROR_PEER)
        warnx("%s", accel_error());
    network_free(&host);
    return accel_exit_status(result);
}
