/* All that a coordinator sends, says and records. */
#pragma once

#include "launcher/coordinator/term.h"

void command(struct coordinator *coordinator, int member, struct message message);
/* For those that take part in the attempt. */
void command_attempt(struct coordinator *coordinator, struct message message);
/* For the spares too. */
void command_all(struct coordinator *coordinator, struct message message);
/* For all but our own agent. */
void command_others(struct coordinator *coordinator, struct message message);
void hang_up_on(struct coordinator *coordinator, int member);
/* Sends this to our own agent, and hangs up on everybody else. */
void leave_office(struct coordinator *coordinator, struct message last);

/* A line in events.jsonl, and the hook of that kind. Takes `fields` over. */
void record(struct coordinator *coordinator, const char *kind, json_t *fields);
/* A line for the console of every machine. Unless `kind` is NULL, it is recorded too. */
void say(struct coordinator *coordinator, const char *kind, const char *format, ...)
    PRINTF_LIKE(3, 4);
/* The same for what a report has written, if anything. Frees it. */
void say_report(struct coordinator *coordinator, const char *kind, struct buffer *words);
