#include "launcher/agent/runtime_news.h"

#include <string.h>

#include "launcher/agent/reporting.h"
#include "runtime/include/accel.h"

static void tell_progress(struct agent *agent, enum progress kind,
                          const struct link_message *message) {
    tell(agent, (struct message){.kind = REPORT_PROGRESS,
                                 .body.progress = {kind, message->header.number},
                                 .data = message->text,
                                 .size = message->text_size});
}

static void pass_text_on(struct agent *agent, enum text_kind kind, int rank, const char *text) {
    if (*text)
        tell_text(agent, kind, rank, text, strlen(text));
}

static void take_bootstrap(struct agent *agent, const struct link_message *message,
                           struct bootstrap *bootstrap) {
    const struct attempt *attempt = &agent->attempt;
    int members = 0;
    for (int i = 0; i < attempt->start.workers; i++)
        members += !attempt->workers[i].is_absent;
    if (message->header.number == attempt->group.number &&
        bootstrap_add(bootstrap, attempt->group.number, message->header.code, message->text,
                      message->text_size) == members)
        tell(agent, bootstrap_message(bootstrap));
}

static void take_consent(struct agent *agent, int rank, const struct link_message *message) {
    struct attempt *attempt = &agent->attempt;
    if (!attempt->may_replace)
        return;
    const char *refusal = message->header.code ? NULL : message->text;
    if (!refusal && attempt_worker(attempt, rank)->facts.began_mpi)
        refusal = "the workers use MPI, which cannot outlive a peer";
    if (refusal) {
        pass_text_on(agent, TEXT_WHY_NO_CONSENT, rank, refusal);
    } else {
        if (!attempt->is_recoverable)
            keeper_order(&attempt->keeper, ORDER_STAY, 0, 0);
        attempt->is_recoverable = true;
        buffer_truncate(&attempt->briefing, 0);
        buffer_append(&attempt->briefing, message->text, message->text_size);
    }
    tell_event(agent, (struct event){EVENT_RECOVERABLE, rank, !refusal, 0});
}

static void take_warning(struct agent *agent, const struct link_message *message) {
    unsigned topic = (unsigned)message->header.code % WARNING_TOPICS;
    if (topic == WARNING_OF_ANY_KIND || !agent->has_warned[topic])
        tell_user(agent, "warning", "%s", message->text);
    agent->has_warned[topic] = true;
}

void runtime_news_take(struct agent *agent, int rank, const struct link_message *message,
                       struct bootstrap *bootstrap) {
    struct worker *worker = attempt_worker(&agent->attempt, rank);
    int code = message->header.code;
    switch (message->header.kind) {
    case LINK_NOTE:
        tell_user(agent, "note", "%s", message->text);
        break;
    case LINK_STARTED:
        if (!worker->is_replacement)
            tell_progress(agent, code ? PROGRESS_RESUMED : PROGRESS_FRESH, message);
        break;
    case LINK_COMMITTED: /* One that is not new is no more than a checkpoint to resume from. */
        tell_progress(agent, code ? PROGRESS_COMMITTED : PROGRESS_RESUMED, message);
        break;
    case LINK_FINISHED:
        tell_progress(agent, PROGRESS_FINISHED, message);
        break;
    case LINK_STOPPING:
        tell_of_rank(agent, EVENT_STOPPING, rank, code, 0);
        break;
    case LINK_FAILED:
        pass_text_on(agent, TEXT_ERROR, rank, message->text);
        worker->facts.error_code = code;
        tell_of_rank(agent, code == ACCEL_ERROR_HARDWARE ? EVENT_FAULTED : EVENT_FAILED, rank,
                     code == ACCEL_ERROR_SETTINGS ? EXIT_WRONG_SETTING : 1, 0);
        break;
    case LINK_OFFER:
        worker->facts.released = true;
        pass_text_on(agent, TEXT_WHY_NO_RESCUE, rank, message->text);
        tell_of_rank(agent, EVENT_OFFER, rank, code, message->header.number);
        break;
    case LINK_RESCUED:
        worker->rescuing = false;
        pass_text_on(agent, TEXT_WHY_NO_RESCUE, rank, message->text);
        tell_of_rank(agent, EVENT_RESCUED, rank, code, message->header.number);
        break;
    case LINK_STATELESS:
        tell_of_rank(agent, EVENT_STATELESS, rank, 0, 0);
        break;
    case LINK_BOOTSTRAP:
        take_bootstrap(agent, message, bootstrap);
        break;
    case LINK_RECOVERABLE:
        take_consent(agent, rank, message);
        break;
    case LINK_WANTS_GROUP:
        worker->wants_group = true;
        if (worker->is_absent)
            tell_event(agent, (struct event){.kind = EVENT_READY, .rank = rank});
        break;
    case LINK_AWAITS:
        tell_event(agent, (struct event){EVENT_AWAITS, rank, 0, message->header.number});
        break;
    case LINK_REJOINED:
        tell_event(agent, (struct event){EVENT_REJOINED, rank, 0, message->header.number});
        break;
    case LINK_CANNOT_RECOVER:
        pass_text_on(agent, TEXT_WHY_NO_RECOVERY, rank, message->text);
        tell_of_rank(agent, EVENT_CANNOT_RECOVER, rank, 0, 0);
        break;
    case LINK_WARNING:
        take_warning(agent, message);
        break;
    case LINK_DIGEST:
        tell_event(agent, (struct event){EVENT_DIGEST, rank, code, message->header.number});
        break;
    case LINK_TAINTED:
        tell_event(agent, (struct event){EVENT_TAINTED, rank, code, message->header.number});
        break;
    default:
        break;
    }
}
