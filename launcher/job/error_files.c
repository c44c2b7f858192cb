/* TORCHELASTIC_ERROR_FILE, into which PyTorch's @record writes a worker's exception as JSON.
 *
 * Each worker is given a name in a temporary folder of the attempt's. What a failed worker wrote
 * goes to the summary and the logs. If the launcher was given the variable too, as by TorchX, a job
 * that fails leaves its last attempt's error there. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "launcher/job/state.h"

enum { LARGEST_ERROR_FILE = 1024 * 1024 };

static struct path file_of(const struct path *folder, int rank) {
    char name[48];
    snprintf(name, sizeof name, "rank-%d.error.json", rank);
    return path_join(folder->text, name);
}

void error_files_open(struct job *job) {
    struct path *folder = &job->attempt.error_folder;
    *folder = path_join(temporary_folder(), "accel-errors-XXXXXX");
    if (!mkdtemp(folder->text))
        folder->text[0] = '\0';
    json_decref(job->recorded_error);
    job->recorded_error = NULL;
}

/* An empty name makes @record write nothing, whereas the launcher's own would have several writers.
 */
void error_files_add_rank(const struct job *job, int rank, struct environment *own) {
    const struct path *folder = &job->attempt.error_folder;
    if (plan_has_ranks(job->plan) && !settings_variable(job->settings, ERROR_FILE_VARIABLE))
        environment_set(own, ERROR_FILE_VARIABLE, folder->text[0] ? file_of(folder, rank).text : "",
                        "the plan");
}

/* @record raises the exception again, so stderr has it unless the program has redirected that. */
static void add_to_last_lines(struct buffer *tail, const json_t *message) {
    const char *line =
        json_string_value(json_is_string(message) ? message : json_object_get(message, "message"));
    const char *traceback =
        json_string_value(json_object_get(json_object_get(message, "extraInfo"), "py_callstack"));
    if (line && !memmem(buffer_text(tail), tail->size, line, strlen(line)))
        buffer_printf(tail, "\nin its " ERROR_FILE_VARIABLE ":\n%s\n",
                      traceback ? traceback : line);
}

void error_files_read(struct job *job, int rank, int code) {
    struct attempt *attempt = &job->attempt;
    struct worker *worker = &attempt->workers[rank];
    struct buffer text = {0};
    if (attempt->error_folder.text[0] &&
        file_read(file_of(&attempt->error_folder, rank).text, LARGEST_ERROR_FILE, &text) == 0)
        worker->recorded_error = json_loads(buffer_text(&text), 0, NULL);
    buffer_free(&text);
    if (!worker->recorded_error)
        return;
    json_t *message = json_object_get(worker->recorded_error, "message");
    json_object_set_new(message, "errorCode", json_integer(code));
    add_to_last_lines(&worker->streams[STREAM_ERR].tail, message);
    if (attempt->log_folder.text[0])
        json_dump_file(worker->recorded_error, file_of(&attempt->log_folder, rank).text, 0);
    if (!job->recorded_error)
        job->recorded_error = json_incref(worker->recorded_error);
}

void error_files_close(struct job *job) {
    struct attempt *attempt = &job->attempt;
    const struct cause *cause = &job->supervisor.cause;
    /* A worker that only lost its peer may have been the first to exit. */
    if (cause->kind == CAUSE_EXITED && attempt_has(attempt, cause->rank)) {
        json_decref(job->recorded_error);
        job->recorded_error = json_incref(attempt->workers[cause->rank].recorded_error);
    }
    for (int rank = attempt->first; rank < attempt->end; rank++)
        json_decref(attempt->workers[rank].recorded_error);
    if (attempt->error_folder.text[0])
        folder_remove(attempt->error_folder.text);
}

void error_files_conclude(struct job *job) {
    const char *own = getenv(ERROR_FILE_VARIABLE);
    if (job->status != 0 && job->recorded_error && own && *own &&
        json_dump_file(job->recorded_error, own, 0) < 0)
        console_say(&job->console, "cannot write " ERROR_FILE_VARIABLE "=%s: %s", own,
                    strerror(errno));
}
