#include "launcher/agent/error_files.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#define ERROR_FILE_VARIABLE "TORCHELASTIC_ERROR_FILE"

enum { LARGEST_ERROR_FILE = 1024 * 1024 };

struct last_error {
    struct errand errand;
    const char *path;
    json_t *error;
    int write_error;
};

static struct path file_of(const struct path *folder, int rank) {
    char name[48];
    snprintf(name, sizeof name, "rank-%d.error.json", rank);
    return path_join(folder->text, name);
}

struct path error_files_make_folder(void) {
    struct path folder = path_join(temporary_folder(), "accel-errors-XXXXXX");
    return mkdtemp(folder.text) ? folder : (struct path){""};
}

/* An empty name makes @record write nothing, whereas the launcher's own would have several writers.
 */
void error_files_add_rank(const struct agent *agent, int rank, struct environment *own) {
    const struct path *folder = &agent->attempt.error_folder;
    if (plan_has_ranks(agent->plan) && !settings_variable(agent->settings, ERROR_FILE_VARIABLE))
        environment_set(own, ERROR_FILE_VARIABLE, folder->text[0] ? file_of(folder, rank).text : "",
                        "the plan");
}

json_t *error_files_read(const struct path *folder, const struct path *logs, int rank, int code) {
    struct buffer text = {0};
    json_t *error = NULL;
    if (folder->text[0] && file_read(file_of(folder, rank).text, LARGEST_ERROR_FILE, &text) == 0)
        error = json_loads(buffer_text(&text), 0, NULL);
    if (text.size > 0) /* Or it would pass for that of the rank's replacement. */
        unlink(file_of(folder, rank).text);
    buffer_free(&text);
    json_object_set_new(json_object_get(error, "message"), "errorCode", json_integer(code));
    if (error && logs->text[0])
        json_dump_file(error, file_of(logs, rank).text, 0);
    return error;
}

/* @record raises the exception again, so stderr has it unless the program has redirected that. */
static void add_to_tail(const json_t *error, struct buffer *tail) {
    const json_t *message = json_object_get(error, "message");
    const char *line =
        json_string_value(json_is_string(message) ? message : json_object_get(message, "message"));
    const char *traceback =
        json_string_value(json_object_get(json_object_get(message, "extraInfo"), "py_callstack"));
    if (line && !memmem(buffer_text(tail), tail->size, line, strlen(line)))
        buffer_printf(tail, "\nin its " ERROR_FILE_VARIABLE ":\n%s\n",
                      traceback ? traceback : line);
}

void error_files_keep(struct agent *agent, int rank, json_t *error) {
    struct worker *worker = attempt_worker(&agent->attempt, rank);
    add_to_tail(error, &worker->streams[STREAM_ERR].tail);
    worker->recorded_error = json_incref(error);
    if (!agent->recorded_error)
        agent->recorded_error = json_incref(error);
}

/* A worker that only lost its peer may have been the first to exit. */
void error_files_end_attempt(struct agent *agent, int culprit) {
    if (!attempt_has(&agent->attempt, culprit))
        return;
    json_decref(agent->recorded_error);
    agent->recorded_error = json_incref(attempt_worker(&agent->attempt, culprit)->recorded_error);
}

static void write_last_error(struct errand *errand) {
    struct last_error *last = (struct last_error *)errand;
    last->write_error = json_dump_file(last->error, last->path, 0) < 0 ? errno : 0;
}

static void on_last_error_written(struct errand *errand) {
    struct last_error *last = (struct last_error *)errand;
    if (last->write_error)
        console_say(errand->owner, "cannot write " ERROR_FILE_VARIABLE "=%s: %s", last->path,
                    strerror(last->write_error));
    json_decref(last->error);
    free(last);
}

void error_files_conclude(struct agent *agent) {
    const struct services *services = agent->setup.services;
    const char *own = getenv(ERROR_FILE_VARIABLE);
    if (!agent->recorded_error || !own || !*own)
        return;
    struct last_error *last = allocate(1, sizeof *last);
    *last = (struct last_error){.errand = {.work = write_last_error,
                                           .done = on_last_error_written,
                                           .owner = services->console},
                                .path = own,
                                .error = agent->recorded_error};
    agent->recorded_error = NULL;
    errand_run(services->errands, &last->errand);
}
