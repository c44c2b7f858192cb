#include "launcher/report/report.h"

void report_loss(enum loss how, int64_t silence_ns, struct buffer *out) {
    static const char *const words[] = {[LOST_CLOSED] = "its connection closed",
                                        [LOST_FORGED] = "a message from it did not verify",
                                        [LOST_SENSELESS] = "it sent a message that makes no sense",
                                        [LOST_OFFICE] = "it is no longer the coordinator"};
    if (how == LOST_SILENT)
        buffer_printf(out, "nothing was heard from it for %s", duration_text(silence_ns).text);
    else
        buffer_puts(out, words[how]);
}

static const char *describe_loss(const struct member *member, const struct effect *effect,
                                 struct buffer *out) {
    int first = member->first_rank, last = first + member->workers - 1;
    if (!member->taking_part)
        buffer_printf(out, "%s has left: ", member->is.host);
    else if (first == last)
        buffer_printf(out, "%s, with rank %d, was lost: ", member->is.host, first);
    else
        buffer_printf(out, "%s, with ranks %d-%d, was lost: ", member->is.host, first, last);
    report_loss((enum loss)effect->code, effect->ns, out);
    return member->taking_part ? "warning" : "note";
}

static void describe_missing(const struct membership *membership, const char *before,
                             struct buffer *out) {
    buffer_puts(out, before);
    roster_describe_missing(&membership->roster, out);
    buffer_printf(out, " (%d of %d are here)", membership->roster.present, membership->roster.most);
}

static void describe_shortage(const struct membership *membership, const struct effect *effect,
                              const char *who, struct buffer *out) {
    const struct membership_policy *policy = &membership->policy;
    if (effect->code == SHORT_OF_SOUND_NODES) {
        buffer_printf(out,
                      "giving up on %s, which keeps causing failures; the job needs another "
                      "machine in its place",
                      who);
        return;
    }
    describe_missing(membership, "giving up on ", out);
    if (effect->code == SHORT_AT_TIMEOUT)
        buffer_puts(out, "; cluster.join_timeout has passed");
    else if (membership->pinned > policy->least)
        buffer_puts(out, "; the program has state for each worker, so it cannot go on with fewer");
    else if (policy->least == policy->most)
        buffer_puts(out, "; --nodes MIN:MAX lets a job go on with fewer");
    else
        buffer_printf(out, "; the job needs %d", policy->least);
}

static void describe_blame(const struct membership *membership, const struct effect *effect,
                           const char *who, struct buffer *out) {
    int failures = effect->code;
    if (membership->states[effect->member].unwanted) {
        buffer_printf(out, "the job could not start with %s%s",
                      membership->states[effect->member].newcomer ? "the newcomer " : "", who);
        return;
    }
    buffer_printf(out, "%s has caused %d failure%s (cluster.max_failures)", who, failures,
                  plural((uint64_t)failures));
}

const char *report_effect(const struct membership *membership, const struct effect *effect,
                          const char *who, bool uses_runtime, struct buffer *out) {
    switch (effect->kind) {
    case EFFECT_JOINED:
        buffer_printf(out, "%s has joined, and is taken in at the next %s", who,
                      uses_runtime ? "step boundary" : "restart");
        return "note";
    case EFFECT_SPARE:
        buffer_printf(out, "%s waits as a spare%s", who,
                      membership->pinned ? "; the program has state for each worker, which ties "
                                           "the run to their number"
                                         : "");
        return "note";
    case EFFECT_SUSPECT:
        buffer_printf(out, "nothing has been heard from %s for %s; at %s it counts as lost",
                      membership->roster.members[effect->member].is.host,
                      duration_text(effect->ns).text,
                      duration_text(membership->policy.peer_timeout_ns).text);
        return "warning";
    case EFFECT_LOST:
        return describe_loss(&membership->roster.members[effect->member], effect, out);
    case EFFECT_EXPEL:
        describe_blame(membership, effect, who, out);
        buffer_puts(out, effect->code > 0 ? ", and is dropped" : ", which is sent away");
        return "drop";
    case EFFECT_TOLERATE:
        describe_blame(membership, effect, who, out);
        buffer_puts(out, ", but the job cannot do without it; a spare would take its place");
        return "warning";
    case EFFECT_WAITING:
        describe_missing(membership, "waiting for ", out);
        return "note";
    case EFFECT_GIVE_UP:
        describe_shortage(membership, effect, who, out);
        return "note";
    case EFFECT_RESIGN:
        if (effect->code > 0)
            describe_blame(membership, effect, who, out);
        else
            buffer_printf(out, "%s seems to be cut off from the others", who);
        buffer_printf(out, ", and %s; another machine is to be node 0",
                      effect->code > 0 ? "is dropped" : "steps down");
        return effect->code > 0 ? "drop" : "warning";
    case EFFECT_ACTION:
    case EFFECT_PING:
        break;
    }
    return NULL;
}
