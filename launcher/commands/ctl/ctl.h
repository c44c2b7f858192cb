/* accel-ctl's commands. Each returns the status to exit with. */
#pragma once

#include <jansson.h>

#include "launcher/base/support.h"

struct wish {
    const char *folders[2]; /* the second is for comparing two runs, or NULL */
    const char *number;     /* for resize */
    uint64_t step;          /* for rewind and fork */
    const char *new_folder; /* for fork */
    const char *html;
    bool json, watch, prometheus;
};

/* client.c */
bool client_job_runs(const char *folder);
/* The job's answer; NULL if there is none or it is a refusal, which has then been said. With
 * `quiet`, a job that does not run is not worth a word. */
json_t *client_ask(const char *folder, const char *request, bool quiet);
void client_pause(void);

/* live.c */
int ctl_status(const struct wish *wish);
int ctl_stacks(const struct wish *wish);
int ctl_save(const struct wish *wish);
int ctl_stop(const struct wish *wish);
int ctl_resize(const struct wish *wish);

/* checkpoints.c */
int ctl_checkpoints(const struct wish *wish);

/* rewind.c */
int ctl_rewind(const struct wish *wish);

/* fork.c */
int ctl_fork(const struct wish *wish);

/* report.c */
int ctl_report(const struct wish *wish);

/* diff.c */
int ctl_diff(const struct wish *wish);

/* main.c */
/* Without control characters, since it may be a worker's. */
void print_text(const char *text);
/* Takes `value` over. */
void print_json(json_t *value);

static inline const char *text_at(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

static inline double number_at(const json_t *object, const char *key) {
    return json_number_value(json_object_get(object, key));
}

/* Whether a status has anything to tell about machines. */
static inline bool is_of_cluster(const json_t *status) {
    return number_at(status, "machines") > 1 ||
           json_array_size(json_object_get(status, "spares")) > 0;
}
