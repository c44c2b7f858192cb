/* Seeded simulations of the supervisor. For a while anything that can happen does, in any order.
 * After that the workers turn stubborn and only what is certain goes on: timers fire, and SIGKILL
 * kills. So a wait that lacks a deadline shows as a simulation with nothing left to do. */
#include <criterion/criterion.h>
#include <signal.h>

#include "config/base/clock.h"
#include "examples/common/random.h"
#include "launcher/policy/recovery.h"
#include "runtime/protocol/board.h"
#include "runtime/protocol/protocol.h"

enum { SEEDS = 30000, RECOVERING_SEEDS = 30000, MOST_RANKS = 6, MOST_MOVES = 5000 };

struct puppet {
    bool alive, killed, able, writing;
    enum link_state link;
    uint64_t step;
};

struct tally {
    int rescues, second_rescuers, restarts, diagnoses, graces, successes, losses, pauses,
        extensions, replacements, returns, hangs_outlived, interruptions;
};

struct world {
    uint64_t seed, random;
    struct supervisor supervisor;
    struct puppet ranks[MOST_RANKS];
    int workers, attempts, verdicts, status, rescues;
    bool gathering, paused, active, aborted, sweeping, sweep_forced, swept, signalled;
    bool mishap; /* anything but a clean exit, in this attempt */
    bool impatient, extended;
    bool recovers; /* the program can outlive a peer */
    bool is_new;   /* the attempt has had no move yet */
    int64_t now, signalled_at;
    int64_t safe_until; /* a grace, or a second, after the last sign of a save */
    struct cause first_cause;
    struct tally *tally;
};

/* Criterion's own assertions are too slow to pass millions of times. */
static void require(const struct world *w, bool condition, const char *what) {
    if (!condition)
        cr_assert_fail("seed %llu: %s", (unsigned long long)w->seed, what);
}

static int roll(struct world *w, int sides) {
    return (int)(random_next(&w->random) % (uint64_t)sides);
}

static bool has_link(const struct puppet *rank) {
    return rank->link == LINKED || rank->link == OFFERED;
}

static void note_save(struct world *w) {
    int64_t grace = w->supervisor.policy.grace_ns;
    w->safe_until = w->now + (grace > 0 ? grace : NS_PER_S);
}

static void on_start(struct world *w) {
    require(w, !w->active, "two attempts at once");
    require(w, !w->signalled, "an attempt after a stop signal");
    int64_t budget = w->supervisor.policy.max_restarts;
    w->tally->pauses += w->paused;
    w->attempts -= w->paused && w->first_cause.kind == CAUSE_NONE; /* a resize is no restart */
    require(w, budget == RESTARTS_AUTO || w->attempts <= budget, "over the budget");
    w->paused = false;
    w->tally->restarts += w->attempts++ > 0;
    w->active = w->is_new = true;
    w->aborted = w->sweeping = w->sweep_forced = w->swept = w->mishap = false;
    w->extended = false;
    w->safe_until = 0;
    w->rescues = 0;
    w->first_cause.kind = CAUSE_NONE;
    for (int rank = 0; rank < w->workers; rank++)
        w->ranks[rank] = (struct puppet){.alive = true};
}

static void on_rescue(struct world *w, int chosen) {
    struct puppet *rescuer = &w->ranks[chosen];
    require(w, rescuer->link == OFFERED && rescuer->able && !rescuer->killed, "an unfit rescuer");
    for (int rank = 0; rank < w->workers; rank++) {
        const struct puppet *other = &w->ranks[rank];
        require(w, !other->writing, "two rescuers at once");
        require(w, other->link != LINKED, "a rescue beside a worker that may still write");
        if (other->link == OFFERED && other->able && !other->killed &&
            w->supervisor.ranks[rank].history.absence == NOT_ABSENT)
            require(w, other->step <= rescuer->step, "a rescuer without the highest step");
    }
    rescuer->writing = true;
    note_save(w);
    w->tally->rescues++;
    w->tally->second_rescuers += w->rescues++ > 0;
}

static void on_replace(struct world *w, int rank) {
    const struct restarts *restarts = &w->supervisor.restarts;
    require(w, !w->ranks[rank].alive && !has_link(&w->ranks[rank]), "two processes for one rank");
    require(w, !w->aborted && !w->signalled, "a replacement in an attempt that is ending");
    require(w, restarts->budget == RESTARTS_AUTO || restarts->used <= restarts->budget,
            "a replacement over the budget");
    w->ranks[rank] = (struct puppet){.alive = true};
    w->tally->replacements++;
}

static void on_group(const struct world *w) {
    for (int rank = 0; rank < w->workers; rank++) {
        const struct rank_history *history = &w->supervisor.ranks[rank].history;
        require(w, history->is_member || history->absence != NOT_ABSENT, "a survivor is left out");
    }
}

static void carry_out(struct world *w, struct action action) {
    require(w, w->verdicts == 0, "an action after the verdict");
    w->gathering = action.kind == ACTION_GATHER;
    if (action.kind != ACTION_START && action.kind != ACTION_VERDICT && !w->gathering)
        require(w, w->active, "an action on an attempt that is over");
    switch (action.kind) {
    case ACTION_START:
        on_start(w);
        break;
    case ACTION_SIGNAL:
        w->ranks[action.rank].killed |= action.code == SIGKILL;
        require(w,
                action.code != SIGKILL || w->now >= w->safe_until || w->impatient ||
                    w->supervisor.ranks[action.rank].hung ||
                    w->supervisor.ranks[action.rank].history.absence != NOT_ABSENT,
                "a kill within a grace of a save");
        break;
    case ACTION_GRACE_EXTENDED:
        require(w, !w->extended, "the extension is announced twice");
        w->extended = true;
        w->tally->extensions++;
        break;
    case ACTION_ABORT:
        w->aborted = true;
        w->tally->interruptions += w->supervisor.interrupted;
        w->paused |= w->supervisor.paused;
        break;
    case ACTION_REPLACE:
        on_replace(w, action.rank);
        break;
    case ACTION_GROUP:
        on_group(w);
        break;
    case ACTION_REPORT_RETURN:
        w->tally->returns++;
        break;
    case ACTION_CARRY_ON:
        w->first_cause.kind = CAUSE_NONE;
        w->tally->hangs_outlived++;
        break;
    case ACTION_RESCUE:
        on_rescue(w, action.rank);
        break;
    case ACTION_RELEASE:
        for (int rank = 0; rank < w->workers; rank++)
            require(w, !w->ranks[rank].writing, "released during the rescue");
        break;
    case ACTION_SWEEP:
        for (int rank = 0; rank < w->workers; rank++)
            require(w, !w->ranks[rank].alive, "a sweep before every worker is reaped");
        w->sweeping = true;
        w->sweep_forced |= action.code;
        break;
    case ACTION_REPORT:
        require(w, w->swept, "a report before the sweep is over");
        w->active = false;
        break;
    case ACTION_VERDICT:
        require(w, !w->active, "a verdict while an attempt runs");
        w->verdicts++;
        w->status = action.code;
        break;
    default:
        w->tally->diagnoses += action.kind == ACTION_DIAGNOSE;
        w->tally->graces += action.kind == ACTION_GRACE_RAN_OUT;
    }
}

static void carry_out_all(struct world *w) {
    struct buffer *actions = &w->supervisor.actions;
    for (size_t i = 0; i < actions->size / sizeof(struct action); i++)
        carry_out(w, ((const struct action *)actions->data)[i]);
    buffer_truncate(actions, 0);
}

static void tell(struct world *w, enum event_kind kind, int rank, int code) {
    bool provisional = w->supervisor.rescue == AWAITING_CULPRIT;
    supervisor_handle(&w->supervisor, (struct event){kind, rank, code, w->ranks[rank].step},
                      w->now);
    carry_out_all(w);
    const struct cause *cause = &w->supervisor.cause;
    if (w->first_cause.kind == CAUSE_NONE || provisional)
        w->first_cause = *cause;
    require(w, cause->kind == w->first_cause.kind && cause->rank == w->first_cause.rank,
            "a later failure replaced the cause");
    require(w, w->supervisor.restarts.used >= 0, "more restarts refunded than charged");
}

static void leave(struct world *w, int rank, enum stage stage) {
    w->ranks[rank].link = UNLINKED;
    w->ranks[rank].writing = false;
    w->mishap |= stage == STAGE_TRAINING;
    tell(w, EVENT_LEFT, rank, (int)stage);
}

static void die(struct world *w, int rank, enum event_kind kind, int status) {
    w->ranks[rank].alive = false;
    w->mishap |= status != 0 || w->ranks[rank].link == LINKED;
    tell(w, kind, rank, status);
}

static void finish_sweep(struct world *w) {
    for (int rank = 0; rank < w->workers; rank++)
        if (has_link(&w->ranks[rank]))
            leave(w, rank, STAGE_TRAINING);
    w->swept = true;
    tell(w, EVENT_SWEPT, 0, 0);
}

static void fire_timer(struct world *w) {
    int64_t due = supervisor_next_timer(&w->supervisor);
    w->now = due > w->now ? due : w->now;
    tell(w, EVENT_TIMER, 0, 0);
    if (!w->signalled || !w->active || w->now < w->signalled_at + w->supervisor.policy.grace_ns ||
        w->now < w->safe_until)
        return;
    for (int rank = 0; rank < w->workers; rank++)
        require(w, !w->ranks[rank].alive || w->ranks[rank].killed, "a worker outlives the grace");
}

static void move_link(struct world *w, int rank) {
    struct puppet *puppet = &w->ranks[rank];
    if (puppet->link == NEVER_LINKED && !w->aborted && !w->sweeping) {
        puppet->link = LINKED;
        puppet->step = (uint64_t)roll(w, 3 + w->attempts);
        tell(w, EVENT_JOINED, rank, 0);
    } else if (puppet->link == LINKED && (w->aborted || w->signalled)) {
        puppet->link = OFFERED;
        puppet->able = roll(w, 5) > 0;
        tell(w, EVENT_OFFER, rank, puppet->able);
    } else if (puppet->writing && roll(w, 2)) {
        puppet->writing = false;
        tell(w, EVENT_RESCUED, rank, 0);
    }
}

static void lose_node(struct world *w, int first) {
    int count = 1 + roll(w, w->workers - first);
    for (int rank = first; rank < first + count; rank++)
        w->ranks[rank] = (struct puppet){.link = UNLINKED};
    w->tally->losses++;
    tell(w, EVENT_NODE_LOST, first, count);
}

static void gather(struct world *w) {
    w->workers = 1 + roll(w, MOST_RANKS);
    supervisor_handle(&w->supervisor, (struct event){EVENT_GATHERED, w->workers, w->workers, 0},
                      w->now);
    carry_out_all(w);
}

static void rare_move(struct world *w, int rank) {
    static const int signals[] = {SIGINT, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE};
    const struct puppet *puppet = &w->ranks[rank];
    int kind = roll(w, 11);
    w->mishap = true;
    if (kind < 2) {
        w->signalled_at = w->signalled ? w->signalled_at : w->now;
        w->signalled = true;
        int signal = signals[roll(w, COUNT_OF(signals))];
        w->impatient = signal == SIGQUIT || (signal == SIGINT && w->signalled_at < w->now);
        tell(w, EVENT_SIGNAL, 0, signal);
        w->impatient = false;
    } else if (kind == 2 && puppet->link == LINKED) {
        tell(w, roll(w, 2) ? EVENT_FAILED : EVENT_FAULTED, rank, 1);
    } else if (kind == 3 && puppet->link == LINKED) {
        tell(w, EVENT_STOPPING, rank, roll(w, 2) * SIGTERM);
    } else if (kind == 4 && puppet->alive && puppet->link == NEVER_LINKED) {
        die(w, rank, EVENT_CANNOT_START, 127);
    } else if (kind == 5 && w->active) {
        tell(w, roll(w, 2) ? EVENT_KEEPER_LOST : EVENT_ABANDONED, rank, 0);
    } else if (kind == 6 && w->active) {
        lose_node(w, rank);
    } else if (kind == 7 && puppet->link == LINKED) {
        w->paused = true;
        tell(w, EVENT_STOPPING, rank, LINK_PAUSED);
    } else if (kind == 8 && puppet->alive) {
        die(w, rank, EVENT_EXITED_FOR_PEER, 1);
    } else if (w->active) {
        tell(w, EVENT_HUNG, rank, 0);
    }
}

static void save(struct world *w, int rank, bool moving) {
    if (moving && w->supervisor.phase == SUPERVISING)
        note_save(w);
    tell(w, EVENT_SAVING, rank, moving);
}

static void get_going(struct world *w) {
    w->is_new = false;
    for (int rank = 0; rank < w->workers; rank++) {
        move_link(w, rank);
        tell(w, EVENT_RECOVERABLE, rank, true);
    }
}

/* What a linked worker says for the sake of recovery in place. */
static void recovery_move(struct world *w, int rank) {
    enum absence absence = w->supervisor.ranks[rank].history.absence;
    int kind = roll(w, 200);
    if (kind == 0) {
        w->mishap = true;
        tell(w, EVENT_CANNOT_RECOVER, rank, 0);
    } else if (kind == 1) {
        tell(w, EVENT_RECOVERABLE, rank, false);
    } else if (kind == 2) {
        tell(w, EVENT_REGROUP, 0, 0);
    } else if (kind < 8) {
        tell(w, EVENT_IN_BATCH, rank, 1);
    } else if (absence == ABSENT_STARTING) {
        tell(w, EVENT_READY, rank, 0);
    } else if (absence == ABSENT_REJOINING && roll(w, 2)) {
        tell(w, EVENT_REJOINED, rank, 0);
        tell(w, EVENT_RECOVERABLE, rank, true);
    } else {
        supervisor_handle(&w->supervisor,
                          (struct event){EVENT_AWAITS, rank, 0, w->supervisor.recovery.group},
                          w->now);
        carry_out_all(w);
    }
}

static void random_move(struct world *w) {
    int rank = roll(w, w->workers), kind = roll(w, 27);
    const struct puppet *puppet = &w->ranks[rank];
    w->now += roll(w, 4) ? roll(w, 1000) : roll(w, 1500) * NS_PER_MS;
    if (w->gathering && kind > 0)
        gather(w);
    else if (w->recovers && w->is_new)
        get_going(w);
    else if (w->recovers && w->active && !w->aborted && puppet->link == LINKED && roll(w, 3) > 0)
        recovery_move(w, rank);
    else if (kind == 0)
        rare_move(w, rank);
    else if (kind == 1 && roll(w, 3) == 0 && supervisor_next_timer(&w->supervisor) != NEVER)
        fire_timer(w);
    else if (kind <= 3 || !w->active)
        tell(w, roll(w, 2) ? EVENT_TIMER : EVENT_DIAGNOSED, 0, 0);
    else if (kind <= 5 && puppet->alive)
        die(w, rank, EVENT_EXITED, roll(w, 2) * (1 + roll(w, 200)));
    else if (kind <= 7 && has_link(puppet))
        leave(w, rank, (enum stage)roll(w, 3));
    else if (kind <= 12 && w->sweeping)
        finish_sweep(w);
    else if (kind >= 24 && has_link(puppet))
        save(w, rank, kind > 24);
    else
        move_link(w, rank);
}

static void certain_move(struct world *w) {
    bool calm = supervisor_is_calm(&w->supervisor);
    if (w->gathering) {
        gather(w);
        return;
    }
    for (int rank = 0; w->active && rank < w->workers; rank++) {
        const struct puppet *puppet = &w->ranks[rank];
        if (has_link(puppet) && (puppet->killed || calm)) {
            leave(w, rank, calm ? STAGE_ENDED : STAGE_TRAINING);
            return;
        }
        if (puppet->alive && (puppet->killed || calm)) {
            die(w, rank, EVENT_EXITED, calm ? 0 : 128 + SIGKILL);
            return;
        }
    }
    if (w->active && w->sweep_forced) {
        finish_sweep(w);
        return;
    }
    int64_t due = supervisor_next_timer(&w->supervisor);
    require(w, due != NEVER, "a wait with no deadline");
    if (w->active && w->supervisor.rescue == RELEASED)
        require(w, due <= w->now + w->supervisor.policy.grace_ns || due <= w->safe_until,
                "more than the grace with nothing left to save");
    fire_timer(w);
}

static void simulate(uint64_t seed, struct tally *tally) {
    struct world w = {.seed = seed, .random = seed, .tally = tally, .recovers = seed >= SEEDS};
    w.workers = 1 + roll(&w, MOST_RANKS);
    struct supervisor_policy policy = {.workers = w.workers,
                                       .gathers = roll(&w, 2),
                                       .grace_ns = roll(&w, 3) * 5 * NS_PER_S,
                                       .max_restarts = roll(&w, 5) - 1};
    supervisor_begin(&w.supervisor, policy, 0);
    carry_out_all(&w);
    for (int move = 0, chaos = roll(&w, 300); w.verdicts == 0; move++) {
        require(&w, move < MOST_MOVES, "no end");
        (move < chaos ? random_move : certain_move)(&w);
    }
    require(&w, w.mishap || w.signalled || w.status == 0, "a clean attempt failed");
    require(&w, w.status != 0 || (!w.signalled && w.first_cause.kind == CAUSE_NONE),
            "status 0 after a failure or a stop");
    require(&w, supervisor_next_timer(&w.supervisor) == NEVER, "a timer after the verdict");
    for (enum event_kind kind = 0; kind <= EVENT_FOLDER_REMOVED; kind++)
        tell(&w, kind, 0, SIGTERM);
    tally->successes += w.status == 0;
    supervisor_free(&w.supervisor);
}

Test(supervisor, every_history_ends_with_all_reaped_and_one_verdict, .timeout = 120) {
    struct tally tally = {0};
    for (uint64_t seed = 0; seed < SEEDS + RECOVERING_SEEDS; seed++)
        simulate(seed, &tally);
    /* Or the simulation has stopped reaching the states that it is there for. */
    const int counts[] = {tally.rescues,      tally.second_rescuers, tally.restarts,
                          tally.diagnoses,    tally.graces,          tally.successes,
                          tally.losses,       tally.pauses,          tally.extensions,
                          tally.replacements, tally.returns,         tally.hangs_outlived,
                          tally.interruptions};
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        cr_expect_geq(counts[i], 100, "count %zu is %d", i, counts[i]);
}
