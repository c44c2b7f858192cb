#include "launcher/coordinator/speech.h"

#include <string.h>
#include <time.h>

void command(struct coordinator *coordinator, int member, struct message message) {
    message.attempt = coordinator->membership.attempt;
    if (member == 0 && !coordinator->has_left)
        queue_push(coordinator->setup.commands, &message);
    else if (coordinator->peers[member])
        message_send(coordinator->peers[member], &message);
}

void command_attempt(struct coordinator *coordinator, struct message message) {
    const struct roster *roster = &coordinator->membership.roster;
    for (int place = 0; place < roster->count; place++)
        command(coordinator, roster->order[place], message);
}

void command_others(struct coordinator *coordinator, struct message message) {
    for (int member = 1; member < coordinator->membership.roster.room; member++)
        command(coordinator, member, message);
}

void command_all(struct coordinator *coordinator, struct message message) {
    command(coordinator, 0, message);
    command_others(coordinator, message);
}

void hang_up_on(struct coordinator *coordinator, int member) {
    peer_close(coordinator->peers[member]);
    coordinator->peers[member] = NULL;
}

void leave_office(struct coordinator *coordinator, struct message last) {
    command(coordinator, 0, last);
    for (int member = 1; member < coordinator->membership.roster.room; member++)
        hang_up_on(coordinator, member);
    coordinator->has_left = true;
}

static json_t *time_now(void) {
    struct timespec now;
    struct tm parts;
    char seconds[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(seconds, sizeof seconds, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &parts));
    return json_sprintf("%s.%03ldZ", seconds, now.tv_nsec / 1000000);
}

void record(struct coordinator *coordinator, const char *kind, json_t *fields) {
    const struct office *office = coordinator->office;
    json_t *event = json_pack("{so ss}", "time", time_now(), "event", kind);
    if (coordinator->attempt.world > 0)
        json_object_set_new(event, "attempt", json_integer(coordinator->membership.attempt));
    json_object_update(event, fields);
    json_decref(fields);
    if (office->is_open) {
        char *line = must_have(json_dumps(event, JSON_COMPACT));
        size_t size = strlen(line);
        line[size] = '\n';
        disk_sink_write(&coordinator->setup.services->console->records, office->events_fd, line,
                        size + 1);
        free(line);
    }
    hooks_run(coordinator->setup.hooks, event, office->is_open ? office->folder.path.text : NULL);
    json_decref(event);
}

void say_report(struct coordinator *coordinator, const char *kind, struct buffer *words) {
    if (words->size > 0) {
        /* Whoever reads "stopping" may count on it that this machine's workers have been told, so
         * the line waits for the end of the loop's turn, when the commands have been delivered. */
        console_hold(coordinator->setup.services->console, true);
        console_say(coordinator->setup.services->console, "%s", words->data);
        if (!placement_shares_console(&coordinator->setup.plan->placement))
            command_others(coordinator, message_with_text(COMMAND_SAY, words->data));
    }
    if (words->size > 0 && kind)
        record(coordinator, kind, json_pack("{so}", "text", json_text(words->data, words->size)));
    buffer_free(words);
}

void say(struct coordinator *coordinator, const char *kind, const char *format, ...) {
    struct buffer words = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&words, format, arguments);
    va_end(arguments);
    say_report(coordinator, kind, &words);
}
