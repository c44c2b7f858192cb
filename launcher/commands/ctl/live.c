/* The commands that speak to a running job. */
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "launcher/commands/ctl/ctl.h"
#include "launcher/commands/ctl/history.h"
#include "launcher/commands/ctl/prometheus.h"
#include "launcher/commands/ctl/suspicion.h"

static void print_rank(const json_t *rank) {
    const json_t *seconds = json_object_get(rank, "seconds");
    printf("%4.0f  ", number_at(rank, "rank"));
    char *place = format_text("%-12s %8.0f  %-10s", text_at(rank, "host"), number_at(rank, "pid"),
                              text_at(rank, "phase"));
    print_text(place);
    free(place);
    double total = 0;
    for (int part = 0; part < PARTS; part++)
        total += number_at(seconds, step_part_name(part));
    if (total > 0) {
        printf(" %8.0f", number_at(rank, "step"));
        for (int part = 0; part < PARTS; part++)
            printf(" %5.0f%%", 100 * number_at(seconds, step_part_name(part)) / total);
        printf(" %5.0f%%", 100 * number_at(seconds, "caused") / total);
    }
    putchar('\n');
    if (json_object_get(rank, "absent_seconds"))
        printf("      absent for %.1f s\n", number_at(rank, "absent_seconds"));
    if (json_object_get(rank, "gpu"))
        printf("      %s\n", text_at(json_object_get(rank, "gpu"), "text"));
}

static void print_machines(const json_t *status) {
    const json_t *spares = json_object_get(status, "spares");
    if (json_is_integer(json_object_get(status, "machines")))
        printf("; machines: %.0f", number_at(status, "machines"));
    if (json_is_integer(json_object_get(status, "term")))
        printf("; term: %.0f", number_at(status, "term"));
    for (size_t i = 0; i < json_array_size(spares); i++) {
        const char *host = json_string_value(json_array_get(spares, i));
        fputs(i == 0 ? "; spares: " : ", ", stdout);
        print_text(host ? host : "");
    }
}

static void print_suspicion(const json_t *status) {
    struct buffer text = {0};
    suspicion_explain(json_object_get(status, "suspect"), &text);
    print_text(buffer_text(&text));
    fputs(text.size > 0 ? "\n" : "", stdout);
    buffer_free(&text);
}

static void print_status(const char *folder, const json_t *status) {
    const json_t *ranks = json_object_get(status, "ranks");
    printf("%s%s: %s%s", style(STDOUT_FILENO, BOLD), folder, text_at(status, "state"),
           style(STDOUT_FILENO, PLAIN));
    if (json_is_integer(json_object_get(status, "status")))
        printf("; the last job ended with status %.0f", number_at(status, "status"));
    if (number_at(status, "restarts") > 0)
        printf("; restarts: %.0f", number_at(status, "restarts"));
    if (json_is_integer(json_object_get(status, "saved_step")))
        printf("; step %.0f is saved", number_at(status, "saved_step"));
    if (is_of_cluster(status))
        print_machines(status);
    printf("\n%s%s", text_at(status, "progress"), *text_at(status, "progress") ? "\n" : "");
    print_suspicion(status);
    if (json_array_size(ranks) == 0)
        return;
    printf("\nrank  host              pid  phase     %s\n",
           json_object_get(status, "step")
               ? "     step   data   comp   wait   exch update   save   eval caused"
               : "");
    for (size_t i = 0; i < json_array_size(ranks); i++)
        print_rank(json_array_get(ranks, i));
}

/* A launcher that does not answer is a state too. A failure would leave the last figures standing.
 */
static int export_status(const char *folder) {
    json_t *status = client_ask(folder, "status", true);
    if (!status) {
        status = history_last_words(folder);
        if (client_job_runs(folder))
            json_object_set_new(status, "state", json_string("unreachable"));
    }
    prometheus_print(folder, status);
    json_decref(status);
    if (fflush(stdout) == 0 && !ferror(stdout))
        return 0;
    complain("cannot write the metrics: %s", strerror(errno));
    return EXIT_FAILURE;
}

int ctl_status(const struct wish *wish) {
    const char *folder = wish->folders[0];
    if (wish->prometheus)
        return export_status(folder);
    for (bool runs = true; runs;) {
        json_t *status = client_ask(folder, "status", true);
        if (!status && client_job_runs(folder))
            return EXIT_FAILURE;
        runs = status && wish->watch;
        status = status ? status : history_last_words(folder);
        json_t *suspicion = suspicion_of_run(folder);
        if (suspicion)
            json_object_set_new(status, "suspect", suspicion);
        if (wish->watch && !wish->json)
            fputs(is_smart_terminal(STDOUT_FILENO) ? "\033[H\033[J" : "\n", stdout);
        if (wish->json)
            print_json(json_incref(status));
        else
            print_status(folder, status);
        json_decref(status);
        if (fflush(stdout) == 0 && runs)
            sleep(1);
    }
    return 0;
}

int ctl_stacks(const struct wish *wish) {
    json_t *answer = client_ask(wish->folders[0], "stacks", false);
    print_text(text_at(answer, "stacks"));
    json_decref(answer);
    return answer ? 0 : EXIT_FAILURE;
}

static bool lacks_a_rank(const json_t *status) {
    const json_t *ranks = json_object_get(status, "ranks");
    for (size_t i = 0; i < json_array_size(ranks); i++)
        if (json_object_get(json_array_get(ranks, i), "absent_seconds"))
            return true;
    return false;
}

int ctl_save(const struct wish *wish) {
    const char *folder = wish->folders[0];
    size_t failures = history_failed_saves(folder);
    json_t *status = client_ask(folder, "save", false);
    if (!status)
        return EXIT_FAILURE;
    double wanted = number_at(status, "step");
    bool has_explained = false;
    while (status && history_failed_saves(folder) == failures &&
           (!json_is_integer(json_object_get(status, "saved_step")) ||
            number_at(status, "saved_step") < wanted)) {
        if (!has_explained && lacks_a_rank(status)) {
            complain("a worker is being replaced, and the save may have to wait until it is back");
            has_explained = true;
        }
        json_decref(status);
        status = client_ask(folder, "status", true);
    }
    status = status ? status : history_last_words(folder);
    bool saved = json_is_integer(json_object_get(status, "saved_step")) &&
                 number_at(status, "saved_step") >= wanted;
    if (saved)
        printf("step %.0f is saved\n", number_at(status, "saved_step"));
    else
        complain("the save failed; %s/events.jsonl says why", folder);
    json_decref(status);
    return saved ? 0 : EXIT_FAILURE;
}

int ctl_stop(const struct wish *wish) {
    const char *folder = wish->folders[0];
    bool ran = client_job_runs(folder);
    json_t *answer = client_ask(folder, "stop", ran);
    double reached = number_at(answer, "step");
    json_decref(answer);
    if (!ran || (!answer && client_job_runs(folder)))
        return EXIT_FAILURE;
    while (client_job_runs(folder))
        client_pause();
    int result = ctl_status(wish);
    json_t *end = history_last_words(folder);
    if (number_at(end, "saved_step") < reached) {
        complain("the job has stopped, but step %.0f was not saved; see events.jsonl", reached);
        result = EXIT_FAILURE;
    }
    json_decref(end);
    return result;
}

int ctl_resize(const struct wish *wish) {
    char *request = format_text("resize %s", wish->number);
    json_t *status = client_ask(wish->folders[0], request, false);
    free(request);
    double wanted = strtod(wish->number, NULL), asked_in = number_at(status, "attempt");
    while (status && (number_at(status, "workers") != wanted || number_at(status, "step") == 0)) {
        double workers = number_at(status, "workers"), attempt = number_at(status, "attempt");
        json_decref(status);
        if (attempt > asked_in && workers > 0 && workers != wanted) {
            complain("a later resize, to %.0f, has taken the place of this one", workers);
            return EXIT_FAILURE;
        }
        status = client_ask(wish->folders[0], "status", false);
    }
    if (status)
        printf("the job goes on with %.0f worker%s\n", wanted, wanted == 1 ? "" : "s");
    json_decref(status);
    return status ? 0 : EXIT_FAILURE;
}
