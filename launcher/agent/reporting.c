#include "launcher/agent/reporting.h"

void tell(struct agent *agent, struct message report) {
    report.attempt = agent->attempt.number;
    queue_push(agent->setup.reports, &report);
}

void tell_facts(struct agent *agent, int rank) {
    tell(agent,
         (struct message){.kind = REPORT_FACTS,
                          .body.worker = {rank, attempt_worker(&agent->attempt, rank)->facts}});
}

void tell_event(struct agent *agent, struct event event) {
    tell(agent, (struct message){.kind = REPORT_EVENT, .body.event = event});
}

void tell_of_rank(struct agent *agent, enum event_kind kind, int rank, int code, uint64_t step) {
    tell_facts(agent, rank);
    tell_event(agent, (struct event){kind, rank, code, step});
}

void tell_text(struct agent *agent, enum text_kind kind, int rank, const char *text, size_t size) {
    tell(agent, (struct message){
                    .kind = REPORT_TEXT, .body.text = {rank, kind}, .data = text, .size = size});
}

void tell_last_words(struct agent *agent, int rank) {
    const struct worker *worker = attempt_worker(&agent->attempt, rank);
    const struct buffer *tail = &worker->streams[STREAM_ERR].tail;
    tell_text(agent, TEXT_TAIL, rank, tail->data, tail->size);
    tell_text(agent, TEXT_STACK, rank, worker->stack.data, worker->stack.size);
}

void tell_user(struct agent *agent, const char *kind, const char *format, ...) {
    struct buffer text = {0};
    buffer_printf(&text, "%s%c", kind, 0);
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&text, format, arguments);
    va_end(arguments);
    tell(agent, (struct message){.kind = REPORT_SAY, .data = text.data, .size = text.size});
    buffer_free(&text);
}
