/* Who was replaced in place and for how long, or why nobody could be. */
#include <inttypes.h>
#include <string.h>

#include "launcher/policy/recovery.h"
#include "launcher/report/report.h"

enum { MOST_ABSENCES_SHOWN = 6 };

json_t *report_replacement(const struct outcome *outcome, int rank, int64_t now,
                           struct buffer *out) {
    (void)now;
    const struct supervisor *supervisor = outcome->supervisor;
    int64_t number = supervisor->ranks[rank].history.restart_number;
    buffer_printf(out,
                  "rank %d is being replaced, while the others keep their state (restart %" PRId64,
                  rank, number);
    if (supervisor->restarts.budget != RESTARTS_AUTO)
        buffer_printf(out, " of %" PRId64, supervisor->restarts.budget);
    buffer_puts(out, ")");
    return json_pack("{si sI}", "rank", rank, "restarts", (json_int_t)number);
}

json_t *report_return(const struct outcome *outcome, int rank, int64_t now, struct buffer *out) {
    const struct rank_history *history = &outcome->supervisor->ranks[rank].history;
    int64_t absent_ns = now - history->absent_since_ns;
    buffer_printf(out, "rank %d has rejoined at step %" PRIu64 ", after %s", rank,
                  history->rejoined_step, duration_text(absent_ns).text);
    return json_pack("{si sI sf}", "rank", rank, "step", (json_int_t)history->rejoined_step,
                     "seconds", seconds_from_ns(absent_ns));
}

static void describe_repeat(const struct supervisor *supervisor, struct buffer *out) {
    const struct recovery *recovery = &supervisor->recovery;
    buffer_printf(out, "rank %d and then ", recovery->repeat.first);
    if (recovery->repeat.first == recovery->repeat.second)
        buffer_puts(out, "its replacement");
    else
        buffer_printf(out, "rank %d", recovery->repeat.second);
    buffer_printf(out, " died in micro-batch %d of step %" PRIu64,
                  recovery->repeat.batch.number - 1, recovery->repeat.batch.step + 1);
}

static void describe_obstacle(const struct outcome *outcome, struct buffer *out) {
    static const char *const reasons[] = {
        [OBSTACLE_ENDING] = "the attempt was about to end",
        [OBSTACLE_ERROR] = "a worker met an error that ends the attempt",
        [OBSTACLE_MACHINE_LOST] =
            "all of a machine's workers were lost with their launcher or keeper",
        [OBSTACLE_TOO_EARLY] = "it had not finished a step in this attempt",
        [OBSTACLE_REFUSED] = "a worker could not go on without its peers",
        [OBSTACLE_PEER_GONE] = "another worker had stopped training too",
        [OBSTACLE_STEP_GIVEN_UP] = "a worker gave its step up, as for an exception in a hook",
        [OBSTACLE_NO_SURVIVOR] = "no other worker was left with the state",
        [OBSTACLE_TOO_MANY] = "too many ranks were absent at once",
        [OBSTACLE_BAD_MACHINE] = "its machine has reached cluster.max_failures",
        [OBSTACLE_GAVE_UP] = "a worker gave the recovery up"};
    enum obstacle obstacle = outcome->supervisor->recovery.obstacle;
    if (obstacle == OBSTACLE_SAME_BATCH)
        describe_repeat(outcome->supervisor, out);
    else if (obstacle == OBSTACLE_BUDGET)
        buffer_printf(
            out, "%s had no room for it",
            settings_cite(&outcome->plan->request->settings, SUPERVISOR_MAX_RESTARTS).text);
    else if (obstacle == OBSTACLE_REPLACEMENTS_FAIL)
        buffer_printf(out, "%d replacements in a row failed before they had finished a step",
                      MOST_FAILED_REPLACEMENTS);
    else if (obstacle == OBSTACLE_REFUSED && outcome->why_no_consent)
        buffer_puts(out, outcome->why_no_consent);
    else if (obstacle == OBSTACLE_GAVE_UP && outcome->why_no_recovery)
        buffer_puts(out, outcome->why_no_recovery);
    else
        buffer_puts(out, reasons[obstacle]);
}

static void list_the_absent(const struct outcome *outcome, int64_t until_ns, json_t *event,
                            struct buffer *out) {
    const struct supervisor *supervisor = outcome->supervisor;
    json_t *absent = json_array();
    for (int rank = 0; rank < outcome->world; rank++) {
        const struct rank_history *history = &supervisor->ranks[rank].history;
        /* The others have only just been lost, and the summary speaks of them anyway. */
        if (!history->is_replacement || history->absence == NOT_ABSENT ||
            history->replaced_ns < history->absent_since_ns)
            continue;
        int64_t absent_ns = until_ns - history->absent_since_ns;
        if (json_array_size(absent) < MOST_ABSENCES_SHOWN)
            buffer_printf(out, "\n  rank %d had been absent for %s", rank,
                          duration_text(absent_ns).text);
        json_array_append_new(
            absent, json_pack("{si sf}", "rank", rank, "seconds", seconds_from_ns(absent_ns)));
    }
    if (json_array_size(absent) > MOST_ABSENCES_SHOWN)
        buffer_printf(out, "\n  (and %zu more ranks)",
                      json_array_size(absent) - MOST_ABSENCES_SHOWN);
    if (json_array_size(absent) > 0)
        json_object_set(event, "absent", absent);
    json_decref(absent);
}

void report_fallback(const struct outcome *outcome, json_t *event, struct buffer *out) {
    const struct recovery *recovery = &outcome->supervisor->recovery;
    if (!recovery->is_wanted || recovery->ended_ns == NEVER)
        return;
    if (recovery->obstacle != NO_OBSTACLE) {
        buffer_puts(out, recovery->cause_is_reported ? " was " : "\n  ");
        buffer_puts(out, "not replaced in place, because ");
        size_t start = out->size;
        describe_obstacle(outcome, out);
        json_object_set_new(event, "not_replaced",
                            json_text(buffer_text(out) + start, out->size - start));
    }
    list_the_absent(outcome, recovery->ended_ns, event, out);
}

json_t *report_absent_at_end(const struct outcome *outcome, int64_t now, struct buffer *out) {
    int64_t ended_ns = outcome->supervisor->recovery.ended_ns;
    struct buffer lines = {0};
    json_t *event = json_object();
    list_the_absent(outcome, ended_ns < now ? ended_ns : now, event, &lines);
    if (lines.size == 0) {
        json_decref(event);
        return NULL;
    }
    buffer_printf(out, "the attempt has ended before every replacement had rejoined%s", lines.data);
    buffer_free(&lines);
    json_object_set_new(event, "text", json_text(buffer_text(out), out->size));
    return event;
}
