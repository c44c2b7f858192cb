/* The one summary of a failed attempt, root cause first, for stderr and events.jsonl alike. */
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>

#include "config/base/number.h"
#include "config/base/words.h"
#include "launcher/report/excerpt.h"
#include "launcher/report/report.h"
#include "runtime/include/accel.h"

enum { MOST_GROUPS_SHOWN = 6 };

struct summary {
    const struct outcome *outcome;
    const struct cause *cause;
    bool killed_culprit; /* we did */
    bool is_of_one_rank; /* the attempt goes on */
    struct buffer text;
    json_t *event;
};

static json_t *json_from_buffer(const struct buffer *text) {
    return json_text(buffer_text(text), text->size);
}

static void append_indented(struct buffer *out, const char *lines) {
    for (size_t size = 0; *lines; lines += size + (lines[size] == '\n')) {
        size = strcspn(lines, "\n");
        buffer_printf(out, "\n    %.*s", (int)size, lines);
    }
}

static void describe_end(const struct rank_record *worker, bool killed_by_us, struct buffer *out) {
    int signal = WIFSIGNALED(worker->facts.status) ? WTERMSIG(worker->facts.status) : 0;
    bool ours = (signal == SIGKILL && killed_by_us) ||
                ((signal == SIGTERM || signal == SIGINT) && worker->facts.terminated);
    if (worker->facts.mpi_abort_status)
        buffer_printf(out, "called MPI_Abort with status %d", worker->facts.mpi_abort_status);
    else if (ours)
        buffer_printf(out, "ended by the launcher's %s", signal_name(signal).text);
    else if (signal)
        buffer_printf(out, "killed by %s", signal_name(signal).text);
    else
        buffer_printf(out, "exited with status %d", WEXITSTATUS(worker->facts.status));
}

/* Returns why that is a failure, where it does not look like one. */
static const char *describe_death(const struct summary *summary, struct buffer *out) {
    const struct outcome *outcome = summary->outcome;
    const struct rank_record *worker = &outcome->workers[summary->cause->rank];
    bool killed_by_us = summary->killed_culprit;
    if (summary->cause->kind == CAUSE_LEFT && (worker->facts.status == 0 || killed_by_us)) {
        buffer_puts(out, killed_by_us ? " closed its run" : " exited with status 0");
        return outcome->world > 1 && !summary->is_of_one_rank ? ", while the others waited for it"
                                                              : ", in the middle of training";
    }
    buffer_puts(out, WIFSIGNALED(worker->facts.status) ? " was " : " ");
    describe_end(worker, killed_by_us, out);
    return "";
}

static void describe_place(struct summary *summary, int rank) {
    const struct rank_record *worker = &summary->outcome->workers[rank];
    bool in_words = summary->cause->kind != CAUSE_HUNG;
    if (!worker->facts.runtime_pid)
        return;
    if (worker->facts.stage == STAGE_TRAINING &&
        sample_ends_with(&summary->outcome->samples[rank], worker->facts.step)) {
        if (in_words)
            buffer_puts(&summary->text, " after the last step");
    } else if (worker->facts.stage == STAGE_TRAINING) {
        uint64_t step = worker->facts.step + 1;
        json_object_set_new(summary->event, "step", json_integer((json_int_t)step));
        if (in_words)
            buffer_printf(&summary->text, " at step %" PRIu64, step);
    }
    json_object_set_new(summary->event, "phase", json_string(phase_name(worker->facts.phase)));
    if (in_words)
        buffer_printf(&summary->text, " in \"%s\"", phase_name(worker->facts.phase));
}

static void describe_root_cause(struct summary *summary) {
    const struct outcome *outcome = summary->outcome;
    const struct cause *cause = summary->cause;
    const struct rank_record *worker = &outcome->workers[cause->rank];
    struct buffer *text = &summary->text;
    const char *why = "";
    buffer_puts(text, "root cause: ");
    if (cause->kind == CAUSE_HUNG) {
        buffer_printf(text, "a hang: %s", buffer_text(&outcome->hang));
    } else {
        append_worker(outcome, cause->rank, text);
        if (cause->kind == CAUSE_REPORTED)
            buffer_puts(text, " failed");
        else
            why = describe_death(summary, text);
    }
    describe_place(summary, cause->rank);
    buffer_puts(text, why);

    int signal = WIFSIGNALED(worker->facts.status) ? WTERMSIG(worker->facts.status) : 0;
    if (worker->error)
        buffer_printf(text, ": %s", worker->error);
    else if (worker->facts.killed_for_memory)
        buffer_puts(text, "; the kernel killed it because it was out of memory");
    else if ((signal == SIGKILL || signal == SIGTERM) && cause->kind != CAUSE_HUNG &&
             !summary->killed_culprit && !worker->facts.terminated)
        buffer_puts(text, "; accel-launch did not send that signal");

    /* The usual sender is something that has found it too large. */
    if (signal == SIGKILL && !summary->killed_culprit && worker->facts.peak_mib > 0) {
        buffer_printf(text, "\n  it had held up to %s of RAM",
                      number_format_bytes((uint64_t)worker->facts.peak_mib << 20).text);
        json_object_set_new(summary->event, "peak_mib", json_integer(worker->facts.peak_mib));
    }

    const char *host = worker->host;
    json_t *facts = json_pack("{si so si}", "rank", cause->rank, "host",
                              json_text(host, strlen(host)), "pid", facts_pid(&worker->facts));
    json_object_update(summary->event, facts);
    json_decref(facts);
    if (signal && cause->kind != CAUSE_HUNG)
        json_object_set_new(summary->event, "signal", json_string(signal_name(signal).text));
}

/* torchrun hosts the store itself, so a script may never have needed rank 0 to stay. */
static void explain_lost_store(struct summary *summary) {
    const struct outcome *outcome = summary->outcome;
    const struct rank_record *host = &outcome->workers[0];
    int rank = summary->cause->rank;
    bool has_failed =
        host->facts.status != 0 && !host->facts.terminated && !outcome->supervisor->ranks[0].killed;
    if (rank == 0 || has_failed || summary->cause->kind != CAUSE_EXITED ||
        !excerpt_lost_store(&outcome->workers[rank].tail))
        return;
    bool has_left = host->facts.exited && host->facts.status == 0 && !host->facts.terminated;
    buffer_printf(&summary->text,
                  ", %s\n  rank 0 hosts the store until it exits or calls destroy_process_group(); "
                  "keep it until the others have finished, with a torch.distributed.barrier() on "
                  "every rank before either",
                  has_left ? "because PyTorch's store had left with rank 0"
                           : "after losing its connection to a store, perhaps that of rank 0");
}

static void suggest_sharding(struct summary *summary) {
    const struct outcome *outcome = summary->outcome;
    int rank = summary->cause->rank;
    const struct rank_record *worker = &outcome->workers[rank];
    if (worker->facts.killed_for_memory && worker->facts.runtime_pid &&
        outcome->samples[rank].service == SERVICE_FULL && outcome->world > 1 &&
        settings_is(&outcome->plan->request->settings, TRAINING_SHARD, "off"))
        buffer_puts(&summary->text, "\n  training.shard = optimizer divides the optimizer's state "
                                    "among the workers, and does not change the result");
}

/* The culprit's, and any that is at fault: a broken card may first show in another rank. */
static void add_cards(struct summary *summary) {
    const struct outcome *outcome = summary->outcome;
    for (int rank = 0, shown = 0; rank < outcome->world && shown < MOST_GROUPS_SHOWN; rank++) {
        const struct card_reading *card = &outcome->samples[rank].card;
        if (!card->known || (rank != summary->cause->rank && !reading_blames_card(card)))
            continue;
        append_card(outcome, rank, &summary->text);
        if (reading_blames_card(card))
            json_object_set_new(summary->event, "bad_gpu_of", json_integer(rank));
        shown++;
    }
}

static void add_last_lines(struct summary *summary, int rank) {
    const struct rank_record *worker = &summary->outcome->workers[rank];
    struct excerpt excerpt = excerpt_make(&worker->tail);
    json_object_set_new(summary->event, "stderr", json_from_buffer(&excerpt.last_lines));
    /* A program that has printed the runtime's error has nothing to add to it. */
    bool repeats = worker->error && strstr(buffer_text(&excerpt.last_lines), worker->error);
    if (excerpt.last_lines.size > 0 && !repeats) {
        buffer_printf(&summary->text, "\n  rank %d's last lines on stderr:", rank);
        append_indented(&summary->text, buffer_text(&excerpt.last_lines));
    }
    excerpt_free(&excerpt);
}

/* Calls `show` once for each text in `texts`, with the ranks that share it; the culprit's first. */
static void show_grouped(struct summary *summary, struct buffer *texts,
                         void (*show)(struct summary *, const char *ranks, const struct buffer *)) {
    int count = summary->outcome->world, groups = 0;
    bool *same = allocate((size_t)count, sizeof *same);
    for (int i = -1; i < count; i++) {
        int leader = i < 0 ? summary->cause->rank : i;
        struct buffer text = texts[leader], ranks = {0};
        texts[leader] = (struct buffer){0};
        for (int rank = 0; text.size > 0 && rank < count; rank++) {
            same[rank] = rank == leader || strcmp(buffer_text(&texts[rank]), text.data) == 0;
            if (same[rank])
                buffer_free(&texts[rank]);
        }
        if (text.size > 0 && groups++ < MOST_GROUPS_SHOWN && append_ranks(&ranks, same, count))
            show(summary, buffer_text(&ranks), &text);
        buffer_free(&text);
        buffer_free(&ranks);
    }
    if (groups > MOST_GROUPS_SHOWN)
        buffer_printf(&summary->text, "\n  (and %d more kinds)", groups - MOST_GROUPS_SHOWN);
    free(same);
    free(texts);
}

static void add_group(struct summary *summary, const char *key, const char *ranks,
                      const struct buffer *text) {
    json_array_append_new(
        json_object_get(summary->event, key),
        json_pack("{ss so}", "ranks", strchr(ranks, ' ') + 1, "text", json_from_buffer(text)));
}

static void show_stack(struct summary *summary, const char *ranks, const struct buffer *stack) {
    buffer_printf(&summary->text, "\n  stack of %s, innermost call first:", ranks);
    append_indented(&summary->text, buffer_text(stack));
    add_group(summary, "stacks", ranks, stack);
}

static void add_stacks(struct summary *summary) {
    const struct outcome *outcome = summary->outcome;
    struct buffer *stacks = allocate((size_t)outcome->world, sizeof *stacks);
    for (int rank = 0; rank < outcome->world; rank++) {
        const struct rank_record *worker = &outcome->workers[rank];
        if (summary->is_of_one_rank && rank != summary->cause->rank)
            continue;
        struct excerpt excerpt = excerpt_make(&worker->tail);
        const char *native = buffer_text(&worker->stack);
        /* The interpreter's own frames add nothing to Python's. */
        const char *interpreter = excerpt.python_stack.size > 0 ? strstr(native, "_PyEval") : NULL;
        buffer_append(&stacks[rank], native,
                      interpreter ? (size_t)(interpreter - native) : worker->stack.size);
        buffer_puts(&stacks[rank], buffer_text(&excerpt.python_stack));
        excerpt_free(&excerpt);
    }
    show_grouped(summary, stacks, show_stack);
}

static void show_consequence(struct summary *summary, const char *ranks, const struct buffer *end) {
    const char *verb = starts_with(ranks, "ranks") ? "were " : "was ";
    buffer_printf(&summary->text, "\n  as a consequence, %s %s%s", ranks,
                  strstr(buffer_text(end), " by ") ? verb : "", buffer_text(end));
    add_group(summary, "consequences", ranks, end);
}

/* A fault that follows a micro-batch has ended this rank too, and report_fallback says so. */
static bool died_in_same_batch(const struct recovery *recovery, int rank) {
    return recovery->obstacle == OBSTACLE_SAME_BATCH && rank == recovery->repeat.second;
}

static void add_consequences(struct summary *summary) {
    const struct outcome *outcome = summary->outcome;
    const char *error = outcome->workers[summary->cause->rank].error;
    struct buffer *ends = allocate((size_t)outcome->world, sizeof *ends);
    for (int rank = 0; rank < outcome->world; rank++) {
        const struct rank_record *worker = &outcome->workers[rank];
        if (rank == summary->cause->rank || outcome->supervisor->ranks[rank].hung ||
            died_in_same_batch(&outcome->supervisor->recovery, rank) ||
            (error && worker->error && strcmp(error, worker->error) == 0))
            continue;
        if (worker->facts.released)
            buffer_puts(&ends[rank], "stopped training");
        else if (worker->facts.status != 0)
            describe_end(worker, outcome->supervisor->ranks[rank].killed, &ends[rank]);
    }
    show_grouped(summary, ends, show_consequence);
}

/* A step counts as finished once any rank has finished it, so the others never do its rest. */
static void add_what_is_lost(struct summary *summary, uint64_t saved_step) {
    const struct outcome *outcome = summary->outcome;
    /* Nobody finishes a step before its hooks have ended. */
    if (outcome->supervisor->highest_step < saved_step)
        return;
    bool *behind = allocate((size_t)outcome->world, sizeof *behind);
    for (int rank = 0; rank < outcome->world; rank++)
        behind[rank] = outcome->workers[rank].facts.step < saved_step;
    struct buffer ranks = {0};
    if (append_ranks(&ranks, behind, outcome->world))
        buffer_printf(&summary->text,
                      "\n  %s had not finished step %" PRIu64 ", so what the program does there "
                      "after the update, such as writing files, may be lost; a hook would be run "
                      "again (Run.after_step, or the hooks of accel(3))",
                      buffer_text(&ranks), saved_step);
    buffer_free(&ranks);
    free(behind);
}

static void add_what_is_saved(struct summary *summary) {
    const struct outcome *outcome = summary->outcome;
    if (outcome->run->folder_removed)
        return;
    if (outcome->step_left_aside) {
        buffer_printf(&summary->text,
                      "\n  a survivor left step %" PRIu64
                      " aside; the next start takes it if node 0 shares that machine's run folder",
                      outcome->step_left_aside);
        json_object_set_new(summary->event, "rescued",
                            json_integer((json_int_t)outcome->step_left_aside));
        add_what_is_lost(summary, outcome->step_left_aside);
        return;
    }
    if (outcome->rescued) {
        buffer_printf(&summary->text, "\n  a survivor saved step %" PRIu64 ", %s",
                      outcome->run->saved_step,
                      outcome->supervisor->highest_step < outcome->run->saved_step
                          ? "whose hooks will run again"
                          : "the last one finished");
        json_object_set_new(summary->event, "rescued",
                            json_integer((json_int_t)outcome->run->saved_step));
        add_what_is_lost(summary, outcome->run->saved_step);
        return;
    }
    if (outcome->supervisor->highest_step == 0 ||
        (outcome->run->has_checkpoint &&
         outcome->run->saved_step >= outcome->supervisor->highest_step))
        return;
    const char *otherwise = summary->cause->kind == CAUSE_REPORTED
                                ? "the state may be what caused this error"
                                : "no worker was left to make one";
    buffer_printf(&summary->text, "\n  no rescue, because %s; ",
                  outcome->why_no_rescue ? outcome->why_no_rescue : otherwise);
    if (outcome->run->has_checkpoint)
        buffer_printf(&summary->text, "the last checkpoint is step %" PRIu64 "%s",
                      outcome->run->saved_step,
                      checkpoint_is_in_doubt(outcome->run) ? ", which is in doubt" : "");
    else
        buffer_puts(&summary->text, "there is no checkpoint yet");
}

static void describe_no_start(const struct outcome *outcome, struct buffer *out) {
    int error = outcome->workers[outcome->supervisor->cause.rank].facts.start_error;
    const char *reason = strerror(error);
    if (error == ENOENT)
        reason = "it or its interpreter is missing; check its #! line, and that line's ending";
    else if (error == ENOEXEC)
        reason = "it is no program for this machine; a script needs a #! line";
    if (outcome->places > 1)
        buffer_printf(out, "on %s: ", outcome->workers[outcome->supervisor->cause.rank].host);
    if (outcome->start_fault.text[0])
        buffer_puts(out, outcome->start_fault.text);
    else
        buffer_printf(out, "cannot run %s: %s", outcome->plan->program->path.text, reason);
}

static struct summary begin_summary(const struct outcome *outcome, const struct cause *cause) {
    static const char *const kinds[] = {[CAUSE_CANNOT_START] = "cannot start",
                                        [CAUSE_EXITED] = "exit",
                                        [CAUSE_REPORTED] = "error",
                                        [CAUSE_LEFT] = "exit",
                                        [CAUSE_HUNG] = "hang",
                                        [CAUSE_KEEPER_LOST] = "keeper",
                                        [CAUSE_NODE_LOST] = "node"};
    return (struct summary){.outcome = outcome,
                            .cause = cause,
                            .event = json_pack("{ss si s[] s[]}", "cause", kinds[cause->kind],
                                               "status", cause->status, "stacks", "consequences")};
}

static json_t *end_summary(struct summary *summary, struct buffer *out) {
    json_object_set_new(summary->event, "text", json_from_buffer(&summary->text));
    buffer_append(out, summary->text.data, summary->text.size);
    buffer_free(&summary->text);
    return summary->event;
}

static void describe_culprit(struct summary *summary) {
    describe_root_cause(summary);
    explain_lost_store(summary);
    suggest_sharding(summary);
    add_cards(summary);
    add_last_lines(summary, summary->cause->rank);
    add_stacks(summary);
}

static void add_logs(struct summary *summary) {
    const struct outcome *outcome = summary->outcome;
    if (outcome->log_folder.text[0] && !outcome->run->folder_removed)
        buffer_printf(&summary->text, "\n  each rank's output is in %s", outcome->log_folder.text);
}

json_t *report_lost_worker(const struct outcome *outcome, int rank, int64_t now,
                           struct buffer *out) {
    (void)now;
    const struct rank_history *history = &outcome->supervisor->ranks[rank].history;
    struct summary summary = begin_summary(outcome, &history->loss);
    summary.killed_culprit = history->loss_was_killed;
    summary.is_of_one_rank = true;
    json_object_set_new(summary.event, "in_place", json_true());
    describe_culprit(&summary);
    add_logs(&summary);
    return end_summary(&summary, out);
}

json_t *report_failure(const struct outcome *outcome, struct buffer *out) {
    const struct cause *cause = &outcome->supervisor->cause;
    struct summary summary = begin_summary(outcome, cause);
    if (outcome->supervisor->recovery.cause_is_reported) {
        buffer_printf(&summary.text, "the attempt has ended after all: rank %d", cause->rank);
        json_object_set_new(summary.event, "rank", json_integer(cause->rank));
        report_fallback(outcome, summary.event, &summary.text);
        add_what_is_saved(&summary);
    } else if (cause->kind == CAUSE_CANNOT_START) {
        describe_no_start(outcome, &summary.text);
        report_fallback(outcome, summary.event, &summary.text);
    } else if (cause->kind == CAUSE_KEEPER_LOST) {
        buffer_puts(&summary.text, "root cause: accel-keeper was killed, and the workers with it");
        report_fallback(outcome, summary.event, &summary.text);
    } else if (cause->kind == CAUSE_NODE_LOST) {
        buffer_printf(&summary.text, "root cause: %s", outcome->lost_node);
        report_fallback(outcome, summary.event, &summary.text);
        add_what_is_saved(&summary);
    } else if (outcome->workers[cause->rank].facts.error_code == ACCEL_ERROR_SETTINGS) {
        buffer_puts(&summary.text, outcome->workers[cause->rank].error);
    } else {
        summary.killed_culprit = outcome->supervisor->ranks[cause->rank].killed;
        describe_culprit(&summary);
        add_consequences(&summary);
        report_fallback(outcome, summary.event, &summary.text);
        add_what_is_saved(&summary);
        add_logs(&summary);
    }
    return end_summary(&summary, out);
}
