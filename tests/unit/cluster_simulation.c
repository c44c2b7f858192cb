/* Seeded simulations of whole clusters, on the model in simulated.h. For a while faults strike in
 * any order. Then they stop, and every launcher must end. A job may fail only for a reason that the
 * model can confirm. Compile with -DSEEDS=N for a longer search. */
#include <criterion/criterion.h>
#include <signal.h>

#include "tests/unit/simulated.h"

#ifndef SEEDS
#define SEEDS 3000
#endif

#define LONGEST_FAULTS_NS (40 * NS_PER_S)
/* So long that the faults cannot outlast it. */
#define PATIENT_NS (120 * NS_PER_S)
#define LONGEST_HISTORY_NS (1000 * NS_PER_S)

void sim_fail(const struct cluster *c, const char *what) {
    cr_assert_fail("seed %llu, at %.1f s: %s", (unsigned long long)c->seed, seconds_from_ns(c->now),
                   what);
}

static bool has_fault(const struct cluster *c, enum fault_kind kind) {
    return c->faults >> kind & 1;
}

/* The end of a passing fault, which may be short or far longer than the timeouts. */
static int64_t disturb(struct cluster *c) {
    int turns = (int)(c->policy.peer_timeout_ns / TURN_NS) * (1 + 4 * roll(c, 2));
    int64_t until = c->now + roll(c, turns) * TURN_NS;
    c->disturbed_until_ns = until > c->disturbed_until_ns ? until : c->disturbed_until_ns;
    return until;
}

void sim_tempt(struct launcher *l) {
    struct cluster *c = l->cluster;
    /* Most verdicts fall after the faults have stopped, and would never race with a claim. */
    bool concludes = l->office.state == CONCLUDING && c->term == 1;
    if (concludes ? roll(c, 4) > 0 : c->now >= c->calm_from_ns || roll(c, 16) > 0)
        return;
    if (has_fault(c, FREEZE) && roll(c, 3))
        l->frozen_until_ns = disturb(c);
    else if (has_fault(c, KILL))
        l->dies_ns = c->now + roll(c, 6) * TURN_NS;
}

static void add_launcher(struct cluster *c, int machine, enum flaw flaw) {
    if (c->count == MOST_LAUNCHERS)
        return;
    struct launcher *l = &c->launchers[c->count];
    int workers = 1 + roll(c, 2);
    *l = (struct launcher){.cluster = c,
                           .number = c->count++,
                           .machine = machine,
                           .flaw = flaw,
                           .sees_folder = machine == 0 || roll(c, 100) < c->percent_sharing,
                           .dies_ns = NEVER,
                           .applicant = {.id = random_next(&c->random),
                                         .node_rank = c->is_ranked && machine < c->policy.most
                                                          ? machine
                                                          : ANY_NODE_RANK,
                                         .workers = workers,
                                         .most_workers = workers + roll(c, 2),
                                         .leads_machine = true}};
    sim_launch(l);
}

static void kill_launcher(struct launcher *l, bool silently) {
    l->is_powered_off = silently;
    for (struct connection *each = l->cluster->connections; silently && each; each = each->older)
        each->is_cut |= each->caller == l || each->listener == l;
    l->was_removed = true;
    sim_end_launcher(l);
}

static void stop(struct launcher *l) {
    static const int signals[] = {SIGINT, SIGTERM, SIGQUIT, 0};
    int signal = signals[roll(l->cluster, COUNT_OF(signals))];
    l->cluster->was_stopped = true;
    l->was_removed |= signal != 0;
    sim_report(l, signal ? EVENT_SIGNAL : EVENT_WARNING, 0, signal);
}

static void break_connection(struct launcher *l, bool silently) {
    if (!l->connection || l->connection->listener == l)
        return;
    disturb(l->cluster);
    l->connection->is_cut |= silently;
    sim_reset(l->connection);
}

static void strike_launcher(struct launcher *l, enum fault_kind kind) {
    struct cluster *c = l->cluster;
    struct puppet *worker = &l->agent.workers[roll(c, 2)];
    c->program_failed |= kind == CRASH || kind == HANG;
    if (kind == KILL || kind == POWER_LOSS) {
        kill_launcher(l, kind == POWER_LOSS);
    } else if (kind == FREEZE) {
        l->frozen_until_ns = disturb(c);
        if (roll(c, 2))
            l->disk_stalls_until_ns = l->frozen_until_ns;
    } else if (kind == PARTITION) {
        l->side = 1 + roll(c, 2);
        l->apart_until_ns = disturb(c);
    } else if (kind == RESET || kind == CUT) {
        break_connection(l, kind == CUT);
    } else if (kind == SLOW_DISK) {
        l->disk_stalls_until_ns = disturb(c);
    } else if (kind == CRASH && worker->signal != SIGKILL) {
        worker->signal = SIGSEGV;
    } else if (kind == HANG) {
        sim_hang(l, worker);
    } else if (kind == BAD_NODE && l->flaw == SOUND) {
        l->flaw = CRASHES;
    } else if (kind == RESIZE && sim_is_listening(l) && c->now >= l->frozen_until_ns) {
        sim_resize(l);
    } else if (kind == STOP) {
        stop(l);
    }
}

static bool is_rendezvous_free(const struct cluster *c) {
    for (int i = 0; i < c->count; i++)
        if (c->launchers[i].machine == 0 && c->launchers[i].is_alive)
            return false;
    return true;
}

static void strike(struct cluster *c) {
    enum fault_kind kind = (enum fault_kind)roll(c, FAULT_KINDS);
    struct launcher *l = &c->launchers[roll(c, c->count)];
    for (int i = 0; i < c->count; i++)
        if (sim_is_listening(&c->launchers[i]) && roll(c, 3) == 0)
            l = &c->launchers[i];
    if (!has_fault(c, kind))
        return;
    if (kind == JOIN && !c->policy.is_closed)
        add_launcher(c, c->count, c->committed > 0 && roll(c, 2) ? CANNOT_START : SOUND);
    else if (kind == RELAUNCH && !c->policy.is_closed && is_rendezvous_free(c))
        add_launcher(c, 0, SOUND);
    else if (l->is_alive)
        strike_launcher(l, kind);
}

/* Those that could carry the job on, whether or not they have stayed to do so. */
static int count_survivors(const struct cluster *c) {
    int count = 0;
    for (int i = 0; i < c->count; i++) {
        const struct launcher *l = &c->launchers[i];
        count += !l->was_removed && l->flaw == SOUND &&
                 l->known_instance == c->files[c->term].lease.instance;
    }
    return count;
}

/* Under srun the job does not wait long for a launcher that is out of reach. */
static bool may_have_missed_some(const struct cluster *c) {
    int64_t lingering_ns = 4 * c->policy.peer_timeout_ns + 3 * c->policy.supervision.grace_ns;
    return c->policy.join_timeout_ns < PATIENT_NS ||
           (c->policy.is_closed && c->disturbed_until_ns > 0 &&
            c->now < c->disturbed_until_ns + lingering_ns);
}

static bool may_refuse_restart(const struct launcher *l) {
    const struct cluster *c = l->cluster;
    const struct supervisor *s = &l->office.membership.supervisor;
    int64_t budget = c->policy.supervision.max_restarts;
    if (budget == RESTARTS_AUTO)
        return c->committed == 0 || (c->program_failed && s->decision.outcome > RESTART_FREE);
    c->tallies[SPENT_BUDGETS] += s->decision.outcome == RESTART_OVER_BUDGET;
    /* A successor must take the last attempt that it knows of to have failed. */
    return l->office.failures + (int)l->office.file.lease.term - 1 > budget;
}

/* A job that is begun anew has no sound attempt by which to tell a broken launcher. */
static bool began_with_broken_launcher(const struct cluster *c) {
    for (int i = 0; i < c->count; i++)
        if (c->launchers[i].flaw == CANNOT_START && c->launchers[i].is_founder)
            return true;
    return false;
}

void sim_judge_verdict(const struct launcher *l, int status) {
    const struct cluster *c = l->cluster;
    const struct membership *m = &l->office.membership;
    int least = l->office.pinned ? l->office.pinned : c->policy.least;
    bool is_short = count_survivors(c) < least || may_have_missed_some(c);
    c->tallies[SUCCESSES] += status == 0;
    c->tallies[OWED_SUCCESSES] += status == 0 && !is_short && c->term > 2;
    c->tallies[REQUEUES] += m->lacks_node && c->can_requeue;
    require(c, status != 0 || c->committed == c->total_steps, "success before the last commit");
    require(c, status != 0 || !m->lacks_node, "a requeue after success");
    require(c,
            status == 0 || c->was_stopped || may_refuse_restart(l) || is_short ||
                began_with_broken_launcher(c) || (c->can_requeue && l->office.lacks_sound_nodes),
            "the job fails though enough sound launchers survive");
}

static void configure(struct cluster *c) {
    static const int budgets[] = {RESTARTS_AUTO, RESTARTS_AUTO, 1000, 1000, 2};
    struct membership_policy *policy = &c->policy;
    policy->least = 1 + roll(c, 3);
    policy->most = policy->places = policy->least + (policy->least == 1) + roll(c, 3);
    policy->max_failures = 3;
    policy->peer_timeout_ns = policy->last_call_ns = (4 + 4 * roll(c, 2)) * NS_PER_S;
    policy->join_timeout_ns = roll(c, 8) ? PATIENT_NS : 10 * NS_PER_S;
    policy->is_closed = roll(c, 3) == 0;
    policy->supervision.grace_ns = (2 + 4 * roll(c, 2)) * NS_PER_S;
    policy->supervision.max_restarts = budgets[roll(c, COUNT_OF(budgets))];
    c->can_requeue = policy->is_closed && roll(c, 2);
    c->is_ranked = roll(c, 2);
    c->is_pinned = roll(c, 8) == 0;
    c->names_folder = roll(c, 2);
    c->percent_sharing = roll(c, 4) ? 100 : 50 * roll(c, 2);
    c->total_steps = draw(&c->random, 20, 100);
    c->calm_from_ns = roll(c, LONGEST_FAULTS_NS / TURN_NS) * TURN_NS;
    for (int kind = 0; kind < FAULT_KINDS; kind++)
        c->faults |= (unsigned)(roll(c, kind == STOP ? 8 : 3) == 0) << kind;
}

/* False once every launcher has ended. */
static bool take_turn(struct cluster *c) {
    bool any = false;
    c->now += TURN_NS;
    if (c->now < c->calm_from_ns && roll(c, 8) == 0)
        strike(c);
    for (int i = 0, first = roll(c, c->count); i < c->count; i++) {
        struct launcher *l = &c->launchers[(first + i) % c->count];
        if (c->now >= l->apart_until_ns)
            l->side = 0;
        if (l->is_alive && c->now >= l->dies_ns)
            kill_launcher(l, false);
        if (!l->is_alive)
            continue;
        any = true;
        sim_run_workers(l);
        sim_run_launcher(l);
    }
    return any;
}

static void cluster_free(struct cluster *c) {
    for (int i = 0; i < c->count; i++) {
        follower_free(&c->launchers[i].follower);
        buffer_free(&c->launchers[i].agent.events.items);
    }
    while (c->connections) {
        struct connection *connection = c->connections;
        c->connections = connection->older;
        buffer_free(&connection->notes[UP].items);
        buffer_free(&connection->notes[DOWN].items);
        free(connection);
    }
    while (c->gangs) {
        struct gang *gang = c->gangs;
        c->gangs = gang->older;
        free(gang);
    }
    free(c);
}

static void simulate(uint64_t seed, int *tallies) {
    struct cluster *c = allocate(1, sizeof *c);
    c->seed = c->random = seed;
    c->tallies = tallies;
    configure(c);
    int count = c->policy.is_closed
                    ? c->policy.most
                    : c->policy.least + roll(c, c->policy.most - c->policy.least + 3);
    for (int machine = 0; machine < count; machine++)
        add_launcher(c, machine, SOUND);
    while (take_turn(c))
        require(c, c->now < LONGEST_HISTORY_NS, "a launcher never ends");
    require(c,
            c->files[c->term].lease.state == LEASE_ENDED || c->term == 0 ||
                count_survivors(c) == 0 || c->policy.join_timeout_ns < PATIENT_NS,
            "no verdict, though a launcher survived that could give one");
    cluster_free(c);
}

Test(cluster, every_history_ends_with_one_verdict_one_publisher_and_every_commit, .timeout = 120) {
    int tallies[TALLIES] = {0};
    for (uint64_t seed = 0; seed < SEEDS; seed++)
        simulate(seed, tallies);
    /* Or the simulation has stopped reaching the states that it is there for. */
    for (int i = 0; i < TALLIES; i++)
        cr_expect_geq(tallies[i], 5, "tally %d is %d", i, tallies[i]);
}
