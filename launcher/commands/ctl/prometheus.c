/* node_exporter's textfile collector refuses timestamps and repeated samples, and wants each
 * metric's samples together. A figure that the status lacks has no sample, rather than a zero. */
#include "launcher/commands/ctl/prometheus.h"

#include <stdio.h>
#include <string.h>

#include "launcher/commands/ctl/ctl.h"
#include "launcher/commands/ctl/history.h"

#define BYTES_PER_MIB (1024.0 * 1024.0)

struct metric {
    const char *name, *help;
    const char *key;
    double unit; /* what the figure is multiplied by */
};

static const struct metric of_job[] = {
    {"accel_exit_status", "The status with which the last job ended.", "status", 1},
    {"accel_restarts_total", "Restarts of this job.", "restarts", 1},
    {"accel_attempt", "The attempt's number, from 0.", "attempt", 1},
    {"accel_workers", "Workers in this attempt.", "workers", 1},
    {"accel_step", "Steps finished.", "step", 1},
    {"accel_planned_steps", "The run's length in steps.", "total_steps", 1},
    {"accel_saved_step", "The step of the newest checkpoint.", "saved_step", 1},
    {"accel_loss", "The last step's loss.", "loss", 1},
    {"accel_learning_rate", "The last step's learning rate.", "lr", 1},
    {"accel_samples_per_second", "The speed over the last few seconds.", "samples_per_second", 1},
};
static const struct metric of_cluster[] = {
    {"accel_machines", "Machines in this attempt.", "machines", 1},
    {"accel_term", "Grows whenever another machine becomes the coordinator.", "term", 1},
};
static const struct metric of_card[] = {
    {"accel_gpu_temperature_celsius", "The temperature of the rank's GPU.", "celsius", 1},
    {"accel_gpu_memory_used_bytes", "Memory in use on the rank's GPU.", "used_mib", BYTES_PER_MIB},
    {"accel_gpu_memory_bytes", "All memory of the rank's GPU.", "total_mib", BYTES_PER_MIB},
    {"accel_gpu_throttled", "Whether the rank's GPU is throttled.", "throttled", 1},
    {"accel_gpu_at_fault", "Whether the rank's GPU has reported a fault.", "at_fault", 1},
};
static const char *const states[] = {"running",  "recovering",  "waiting for machines",
                                     "stopping", "not running", "unreachable"};

struct page {
    const char *folder;
    const char *described; /* the metric whose header was printed last */
    struct buffer labels;  /* of the next sample, besides the folder's */
};

static void append_label(struct buffer *out, const char *name, const char *value) {
    struct buffer valid = {0};
    utf8_append_repaired(&valid, value, strlen(value));
    buffer_printf(out, "%s=\"", name);
    for (const char *next = buffer_text(&valid); *next; next++) {
        if (strchr("\\\"\n", *next))
            buffer_printf(out, "\\%c", *next == '\n' ? 'n' : *next);
        else
            buffer_append(out, (unsigned char)*next < ' ' ? " " : next, 1);
    }
    buffer_puts(out, "\"");
    buffer_free(&valid);
}

static void label(struct page *page, const char *name, const char *value) {
    buffer_puts(&page->labels, ",");
    append_label(&page->labels, name, value);
}

static void label_number(struct page *page, const char *name, double value) {
    buffer_printf(&page->labels, ",%s=\"%.0f\"", name, value);
}

static void label_rank(struct page *page, const json_t *rank) {
    label_number(page, "rank", number_at(rank, "rank"));
    label(page, "host", text_at(rank, "host"));
}

static void print_sample(struct page *page, const char *name, const char *help, double value) {
    if (!page->described || strcmp(page->described, name) != 0)
        printf("# HELP %s %s\n# TYPE %s %s\n", name, help, name,
               ends_with(name, "_total") ? "counter" : "gauge");
    page->described = name;
    struct buffer run = {0};
    append_label(&run, "run", page->folder);
    printf("%s{%s%s} %.15g\n", name, buffer_text(&run), buffer_text(&page->labels), value);
    buffer_free(&run);
    buffer_free(&page->labels);
}

static void print_metric(struct page *page, const struct metric *metric, const json_t *object) {
    const json_t *figure = json_object_get(object, metric->key);
    if (json_is_boolean(figure))
        print_sample(page, metric->name, metric->help, json_is_true(figure));
    else if (json_is_number(figure))
        print_sample(page, metric->name, metric->help, json_number_value(figure) * metric->unit);
    buffer_free(&page->labels);
}

static void print_state(struct page *page, const char *state) {
    static const char help[] = "1 for the state that the job is in, and 0 for the others.";
    print_sample(page, "accel_up", "Whether a launcher runs in the folder and answers.",
                 strcmp(state, "not running") != 0 && strcmp(state, "unreachable") != 0);
    for (size_t i = 0; i < COUNT_OF(states); i++) {
        if (strcmp(state, states[i]) == 0)
            continue;
        label(page, "state", states[i]);
        print_sample(page, "accel_state", help, 0);
    }
    label(page, "state", state);
    print_sample(page, "accel_state", help, 1);
}

static void print_times(struct page *page, const json_t *ranks) {
    static const struct metric caused = {"accel_rank_caused_wait_seconds_total",
                                         "How long the mean worker has waited for this rank.",
                                         "caused", 1};
    struct metric spent = {"accel_rank_phase_seconds_total",
                           "The rank's time in each phase, in this attempt.", NULL, 1};
    size_t i = 0;
    const json_t *rank = NULL;
    json_array_foreach (ranks, i, rank) {
        for (int part = 0; part < PARTS; part++) {
            spent.key = step_part_name(part);
            label_rank(page, rank);
            label(page, "phase", spent.key);
            print_metric(page, &spent, json_object_get(rank, "seconds"));
        }
    }
    json_array_foreach (ranks, i, rank) {
        label_rank(page, rank);
        print_metric(page, &caused, json_object_get(rank, "seconds"));
    }
}

static void print_ranks(struct page *page, const json_t *ranks) {
    static const struct metric step = {"accel_rank_step", "Steps that the rank has finished.",
                                       "step", 1};
    size_t i = 0;
    const json_t *rank = NULL;
    json_array_foreach (ranks, i, rank) {
        const char *phase = text_at(rank, "phase");
        label_rank(page, rank);
        print_sample(page, "accel_rank_up", "Whether the rank is not ended, stopped or absent.",
                     strcmp(phase, "ended") != 0 && strcmp(phase, "stopped") != 0 &&
                         strcmp(phase, "absent") != 0);
    }
    json_array_foreach (ranks, i, rank) {
        label_rank(page, rank);
        print_metric(page, &step, rank);
    }
    print_times(page, ranks);
    for (size_t metric = 0; metric < COUNT_OF(of_card); metric++) {
        json_array_foreach (ranks, i, rank) {
            const json_t *card = json_object_get(rank, "gpu");
            label_rank(page, rank);
            label_number(page, "gpu", number_at(card, "index"));
            print_metric(page, &of_card[metric], card);
        }
    }
}

static void print_cluster(struct page *page, const json_t *status) {
    const json_t *spares = json_object_get(status, "spares");
    for (size_t i = 0; i < COUNT_OF(of_cluster); i++)
        print_metric(page, &of_cluster[i], status);
    if (spares)
        print_sample(page, "accel_spares", "Machines that wait as spares.",
                     (double)json_array_size(spares));
    /* Two launchers may wait on one host. */
    json_t *counts = json_object(), *value = NULL;
    for (size_t i = 0; i < json_array_size(spares); i++) {
        const char *host = json_string_value(json_array_get(spares, i));
        if (host)
            json_object_set_new(counts, host, json_real(number_at(counts, host) + 1));
    }
    const char *host = NULL;
    json_object_foreach (counts, host, value) {
        label(page, "host", host);
        print_sample(page, "accel_host_spares", "Spares on this host.", json_number_value(value));
    }
    json_decref(counts);
}

/* A run's label must not depend on where the command is given, nor change when its folder is made.
 */
static char *absolute_name(const char *folder) {
    char *here = *folder == '/' ? NULL : realpath(".", NULL);
    char *whole = format_text("%s/%s", here ? here : "", folder);
    struct buffer name = {0};
    for (char *rest = whole, *part; (part = strsep(&rest, "/"));)
        if (*part && strcmp(part, ".") != 0)
            buffer_printf(&name, "/%s", part);
    buffer_puts(&name, name.size > 0 ? "" : "/");
    free(whole);
    free(here);
    return must_have(name.data);
}

void prometheus_print(const char *folder, const json_t *status) {
    char *name = absolute_name(folder);
    struct page page = {.folder = name};
    print_state(&page, text_at(status, "state"));
    for (size_t i = 0; i < COUNT_OF(of_job); i++)
        print_metric(&page, &of_job[i], status);
    if (is_of_cluster(status))
        print_cluster(&page, status);
    print_ranks(&page, json_object_get(status, "ranks"));
    free(name);
}
