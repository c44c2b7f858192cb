/* Each run changes one thing from the first, so the first that differs from it shows the cause. */
#include "launcher/commands/launch/verify.h"

#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "launcher/commands/launch/rehearsal.h"
#include "launcher/commands/launch/trace.h"
#include "runtime/protocol/board.h"

enum { LONGEST_LOG = 256 << 20, LOG_BYTES_SHOWN = 3000 };

enum cause_of_parting { UNSEEDED_START, UNSEEDED_DATA, UNREPEATED_PASS, RANK, UNSAVED_STATE };

static const char *const causes[] = {
    [UNSEEDED_START] = "an unseeded start. Seed whatever makes the initial weights",
    [UNSEEDED_DATA] = "an unseeded start. The data set differs, so seed its split or shuffle",
    [UNREPEATED_PASS] = "a pass that does not repeat. Look for random numbers that do not come "
                        "from the run's seeds, a clock, the order of a set in Python "
                        "(PYTHONHASHSEED), or a kernel that is not deterministic",
    [RANK] = "a dependence on the rank. Look for a use of the rank or of the number of workers, "
             "and for anything that one micro-batch leaves behind for the next",
    [UNSAVED_STATE] = "state that is not saved. Look for something that changes from step to step, "
                      "such as a counter or a generator, and register it with the run",
};

struct verification {
    const struct plan *plan;
    char scratch[32];
    struct trace first;
    bool keeps_scratch;
    int checks_left_out;
};

static int say(int status, const char *format, ...) PRINTF_LIKE(2, 3);

static int say(int status, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    putchar('\n');
    fflush(stdout);
    return status;
}

static struct rehearsal rehearsal_named(const struct verification *v, const char *name) {
    struct rehearsal rehearsal = {
        .folder = path_join(v->scratch, name),
        .workers = v->plan->workers,
        .steps = settings_count(&v->plan->request->settings, LAUNCH_VERIFY_STEPS)};
    snprintf(rehearsal.log.text, sizeof rehearsal.log.text, "%s/%s.log", v->scratch, name);
    return rehearsal;
}

static void show_end_of_log(const char *path) {
    struct buffer log = {0};
    file_read(path, LONGEST_LOG, &log);
    const char *text = buffer_text(&log);
    const char *cut = log.size > LOG_BYTES_SHOWN ? text + log.size - LOG_BYTES_SHOWN : NULL;
    fputs(!cut ? text : strchr(cut, '\n') ? strchr(cut, '\n') + 1 : cut, stderr);
    buffer_free(&log);
}

static int rehearse(struct verification *v, const struct rehearsal *rehearsal) {
    int stop_signal = 0, status = rehearsal_run(rehearsal, v->plan->request, &stop_signal);
    if (stop_signal)
        return EXIT_SIGNAL_BASE + stop_signal;
    if (status == (rehearsal->ends_in_kill ? EXIT_SIGNAL_BASE + SIGKILL : 0))
        return 0;
    show_end_of_log(rehearsal->log.text);
    v->keeps_scratch = true;
    return say(status == EXIT_WRONG_SETTING && !v->first.about ? status : EXIT_FAILURE,
               "not verified: that run ended with status %d; all of its output is in %s", status,
               rehearsal->log.text);
}

static int blame(enum cause_of_parting cause) {
    return say(EXIT_FAILURE, "the likely cause is %s", causes[cause]);
}

static void describe(const struct parting *parting) {
    struct buffer text = {0};
    if (parting->loss_step > 0 && (!parting->tensor || parting->loss_step < parting->step))
        buffer_printf(&text, "the loss differs from step %" PRIu64 " on, %s", parting->loss_step,
                      parting->tensor ? "and " : "though no tensor does yet");
    if (parting->tensor && parting->step == 0)
        buffer_printf(&text, "\"%s\" differs before step 1", parting->tensor);
    else if (parting->tensor)
        buffer_printf(&text, "\"%s\" differs after step %" PRIu64, parting->tensor, parting->step);
    if (parting->tensors > 1)
        buffer_printf(&text, ", as do%s %zu other tensor%s", parting->tensors == 2 ? "es" : "",
                      parting->tensors - 1, plural(parting->tensors - 1));
    say(0, "NOT THE SAME BITS: %s", buffer_text(&text));
    buffer_free(&text);
}

static bool has_other_data(const struct trace *one, const struct trace *other) {
    const char *ours = trace_says(one, "data"), *theirs = trace_says(other, "data");
    return ours && theirs && strcmp(ours, theirs) != 0;
}

/* What two runs that were started alike differ by. */
static enum cause_of_parting cause_between_alike(const struct trace *one, const struct trace *other,
                                                 const struct parting *parting) {
    if (parting->tensor && parting->step == one->first)
        return UNSEEDED_START;
    return has_other_data(one, other) ? UNSEEDED_DATA : UNREPEATED_PASS;
}

static int judge_ranks(const struct trace *trace) {
    if (!trace->split.tensor)
        return 0;
    say(0,
        "NOT THE SAME BITS: \"%s\" differs after step %" PRIu64
        " between rank %d and the ranks before it",
        trace->split.tensor, trace->split.step, trace->split.rank);
    return blame(RANK);
}

/* `cause` is what a difference from the first run points to. */
static int judge(const struct verification *v, const struct trace *trace,
                 enum cause_of_parting cause) {
    const struct trace *first = &v->first;
    struct parting parting;
    if (trace_find_parting(first, trace, &parting)) {
        describe(&parting);
        if (cause == RANK && trace->other_data && !first->other_data)
            say(0, "the data set differs between the ranks");
        return blame(cause == UNREPEATED_PASS ? cause_between_alike(first, trace, &parting)
                                              : cause);
    }
    if (!trace->about)
        return say(EXIT_FAILURE, "NOT THE SAME BITS: this run made no step");
    if (trace->first != first->first || trace->last != first->last) {
        say(0,
            "NOT THE SAME BITS: this run went from step %" PRIu64 " to %" PRIu64
            ", and the first from %" PRIu64 " to %" PRIu64,
            trace->first, trace->last, first->first, first->last);
        return trace->first == first->first
                   ? blame(cause)
                   : say(EXIT_FAILURE, "it may have resumed from files that an earlier run wrote");
    }
    if (cause == UNREPEATED_PASS && has_other_data(first, trace))
        say(0, "warning: the data set differs from the first run's, though these steps do not");
    return judge_ranks(trace);
}

static int compare(struct verification *v, const struct rehearsal *rehearsal,
                   enum cause_of_parting cause) {
    int status = rehearse(v, rehearsal);
    if (status != 0)
        return status;
    struct trace trace;
    trace_read(&trace, rehearsal->folder.text, rehearsal->workers);
    status = judge(v, &trace, cause);
    trace_free(&trace);
    folder_remove(rehearsal->folder.text);
    return status;
}

static int leave_out(struct verification *v, const char *check, const char *why) {
    v->checks_left_out++;
    return say(0, "the run with %s is left out, because %s", check, why);
}

static enum service service_of(const struct trace *trace) {
    return (enum service)json_integer_value(json_object_get(trace->about, "service"));
}

static int run_first(struct verification *v) {
    struct rehearsal rehearsal = rehearsal_named(v, "first");
    say(0, "running up to %" PRIu64 " steps on %d worker%s", rehearsal.steps, rehearsal.workers,
        plural((uint64_t)rehearsal.workers));
    int status = rehearse(v, &rehearsal);
    if (status != 0)
        return status;
    trace_read(&v->first, rehearsal.folder.text, rehearsal.workers);
    folder_remove(rehearsal.folder.text);
    if (!v->first.about)
        return say(EXIT_WRONG_SETTING,
                   "not verified: the program made no step on accel's runtime; a Trainer or "
                   "Accelerate script needs --managed");
    if (service_of(&v->first) == SERVICE_WATCH) {
        show_end_of_log(rehearsal.log.text);
        return say(EXIT_WRONG_SETTING, "not verified: the script is only watched, so the promise "
                                       "does not cover it; see accel-managed(7)");
    }
    if (v->first.last == v->first.first) {
        show_end_of_log(rehearsal.log.text);
        return say(EXIT_WRONG_SETTING, "not verified: the program finished no step%s",
                   v->first.first > 0 ? "; it has resumed a finished run by itself" : "");
    }
    if (!trace_has_changed(&v->first))
        return say(EXIT_WRONG_SETTING, "not verified: these steps changed no tensor, so they show "
                                       "nothing; give more with --verify-steps");
    if (v->first.first > 0)
        leave_out(v, "a fresh start", "the program resumes from files of its own");
    if (v->first.other_data)
        say(0, "warning: the data set differs between ranks 0 and %d", v->first.other_data);
    return 0;
}

static int run_again(struct verification *v) {
    struct rehearsal rehearsal = rehearsal_named(v, "again");
    say(0, "running them again");
    return compare(v, &rehearsal, UNREPEATED_PASS);
}

static int run_on_other_workers(struct verification *v) {
    static const char check[] = "another number of workers";
    struct rehearsal rehearsal = rehearsal_named(v, "resized");
    rehearsal.workers += rehearsal.workers > 1 ? -1 : 1;
    rehearsal.reference_workers = trace_says(&v->first, "reference_workers");
    if (trace_says(&v->first, "tied"))
        return leave_out(v, check, trace_says(&v->first, "tied"));
    if (v->plan->gpus > 0 && rehearsal.workers > v->plan->gpus)
        return leave_out(v, check, "there is only one GPU");
    say(0, "running them on %d worker%s", rehearsal.workers, plural((uint64_t)rehearsal.workers));
    return compare(v, &rehearsal, RANK);
}

static int run_with_kill(struct verification *v) {
    static const char check[] = "a kill and a resume";
    uint64_t steps = v->first.last - v->first.first;
    if (service_of(&v->first) != SERVICE_FULL)
        return leave_out(v, check, "the script does its own saving and resuming");
    if (steps < 2)
        return leave_out(v, check, "the program has only one step");
    struct rehearsal before = rehearsal_named(v, "killed"), after = before;
    before.steps = steps / 2;
    before.ends_in_kill = true;
    after.steps -= before.steps;
    say(0, "running them with a kill after step %" PRIu64 ", and a resume",
        v->first.first + before.steps);
    int status = rehearse(v, &before);
    return status != 0 ? status : compare(v, &after, UNSAVED_STATE);
}

int verify_run(const struct plan *plan) {
    static int (*const runs[])(struct verification *) = {run_first, run_again, run_on_other_workers,
                                                         run_with_kill};
    if (plan->placement.most_nodes > 1 || placement_delegates(&plan->placement)) {
        complain("--verify works on one machine; run it as a single task, or add --standalone");
        return EXIT_WRONG_SETTING;
    }
    /* Here rather than in /tmp, which may have no room for a checkpoint. */
    struct verification v = {.plan = plan, .scratch = "accel-verify-XXXXXX"};
    if (!mkdtemp(v.scratch)) {
        complain("cannot make a folder here: %s", strerror(errno));
        return EXIT_WRONG_SETTING;
    }
    int status = 0;
    for (size_t i = 0; status == 0 && i < COUNT_OF(runs); i++)
        status = runs[i](&v);
    if (status == 0)
        say(0, "verified: the same bits up to step %" PRIu64 "%s", v.first.last,
            v.checks_left_out > 0 ? ", in the runs that were made" : "");
    if (!v.keeps_scratch)
        folder_remove(v.scratch);
    trace_free(&v.first);
    return status;
}
