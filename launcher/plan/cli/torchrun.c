#include "launcher/plan/cli/torchrun.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "config/base/number.h"
#include "launcher/base/support.h"

const struct torchrun_flag torchrun_flags[] = {
    {"nnodes", PET_VALUE},
    {"nproc-per-node", PET_VALUE},
    {"node-rank", PET_VALUE},
    {"master-addr", PET_VALUE},
    {"master-port", PET_VALUE},
    {"local-addr", PET_VALUE},
    /* After those above, which they override in torchrun too. */
    {"rdzv-backend", PET_VALUE},
    {"rdzv-endpoint", PET_VALUE},
    {"rdzv-id", PET_VALUE},
    {"rdzv-conf", PET_VALUE},
    {"standalone", PET_SWITCH},
    {"max-restarts", PET_VALUE},
    {"monitor-interval", PET_VALUE},
    {"shutdown-timeout", PET_VALUE},
    {"start-method", PET_VALUE},
    {"event-log-handler", PET_VALUE},
    {"role", PET_VALUE},
    {"module", PET_SWITCH},
    {"no-python", PET_SWITCH},
    {"run-path", PET_SWITCH},
    {"log-dir", PET_VALUE},
    {"redirects", PET_VALUE},
    {"tee", PET_VALUE},
    {"local-ranks-filter", PET_VALUE},
    {"duplicate-stdout-filters", PET_VALUE},
    {"duplicate-stderr-filters", PET_VALUE},
    {"signals-to-handle", PET_VALUE},
    {"virtual-local-rank", PET_SWITCH},
    {"logs-specs", PET_NONE},
    {"numa-binding", PET_NONE},
    {"help", PET_NONE},
    {0},
};

int torchrun_expand(const char *typed, const char **name, struct fault *fault) {
    struct buffer matches = {0};
    int count = 0;
    *name = NULL;
    for (const struct torchrun_flag *flag = torchrun_flags; flag->name; flag++) {
        if (typed[2] && starts_with_name(flag->name, typed + 2)) {
            buffer_printf(&matches, "%s--%s", count++ ? " or " : "", flag->name);
            *name = flag->name;
        }
    }
    int result = count > 1 ? fail(fault, "%s could be %s", typed, buffer_text(&matches)) : 0;
    buffer_free(&matches);
    return result;
}

int torchrun_read_variable(const struct torchrun_flag *flag, struct pet_variable *variable,
                           struct fault *fault) {
    snprintf(variable->name, sizeof variable->name, "PET_%s", flag->name);
    for (char *letter = variable->name; *letter; letter++)
        *letter = (char)(*letter == '-' ? '_' : toupper((unsigned char)*letter));
    const char *text = getenv(variable->name);
    if (flag->variable == PET_NONE || !text || !*text)
        return 0;
    variable->value = flag->variable == PET_VALUE ? text : NULL;
    int64_t number = 1;
    if (flag->variable == PET_SWITCH && !number_parse_count(text, &number))
        return fail(fault, "%s must be 0 or 1, not \"%.80s\"", variable->name, text);
    return number != 0;
}

enum number { JOIN, STATIC_JOIN, READ, LAST_CALL, INTERVAL, ATTEMPTS, HEARTBEAT, CLOSE, NUMBERS };
enum { NOT_GIVEN = -1, DEFAULT_JOIN_S = 600, DEFAULT_INTERVAL_S = 5, DEFAULT_ATTEMPTS = 3 };

static char *strip(char *text) {
    text += strspn(text, " ");
    for (size_t size = strlen(text); size > 0 && text[size - 1] == ' '; size--)
        text[size - 1] = '\0';
    return text;
}

static int take_pair(const struct flag_use *use, const char *key, const char *value,
                     double numbers[NUMBERS]) {
    static const char *const keys[NUMBERS] = {[JOIN] = "join_timeout",
                                              [STATIC_JOIN] = "timeout",
                                              [READ] = "read_timeout",
                                              [LAST_CALL] = "last_call_timeout",
                                              [INTERVAL] = "keep_alive_interval",
                                              [ATTEMPTS] = "keep_alive_max_attempt",
                                              [HEARTBEAT] = "heartbeat_timeout",
                                              [CLOSE] = "close_timeout"};
    if (!*key || !*value)
        return fail(use->fault, "%s needs KEY=VALUE,..., not \"%.80s\"", use->typed, use->value);
    for (enum number which = 0; which < NUMBERS; which++) {
        int64_t number = 0;
        if (strcmp(key, keys[which]) != 0)
            continue;
        if (!number_parse_count(value, &number))
            return fail(use->fault, "%s: %s needs a whole number, not \"%.80s\"", use->typed, key,
                        value);
        numbers[which] = (double)number;
        return 0;
    }
    if (strcmp(key, "is_host") == 0) {
        if (is_among(value, " 1 true t yes y "))
            return flag_set(use, "cluster.node_rank", "0");
        if (!is_among(value, " 0 false f no n "))
            return fail(use->fault, "%s: is_host needs 0 or 1, not \"%.80s\"", use->typed, value);
    } else if (strcmp(key, "store_type") == 0) {
        if (!same_name(value, "tcp"))
            return fail(use->fault, "%s store_type=%.80s is not supported: launchers meet by TCP",
                        use->typed, value);
    } else {
        request_warn(use->request, "%s: ignoring %.80s, as torchrun does", use->typed, key);
    }
    return 0;
}

static double larger(double a, double b) {
    return a > b ? a : b;
}

static double or_else(double number, double otherwise) {
    return number == NOT_GIVEN ? otherwise : number;
}

static int set_time(const struct flag_use *use, const char *name, double seconds) {
    return seconds == NOT_GIVEN ? 0 : flag_set(use, name, number_format(seconds).text);
}

/* torchrun has several limits on a wait for which the launchers have one, so the longest holds.
 * Leaving never waits here, which meets any close_timeout. */
static int set_timeouts(const struct flag_use *use, const double numbers[NUMBERS]) {
    double join = larger(numbers[JOIN], numbers[STATIC_JOIN]), silence = NOT_GIVEN;
    if (numbers[READ] > or_else(join, DEFAULT_JOIN_S))
        join = numbers[READ];
    if (larger(numbers[HEARTBEAT], larger(numbers[INTERVAL], numbers[ATTEMPTS])) != NOT_GIVEN)
        silence = larger(numbers[HEARTBEAT], or_else(numbers[INTERVAL], DEFAULT_INTERVAL_S) *
                                                 or_else(numbers[ATTEMPTS], DEFAULT_ATTEMPTS));
    if (set_time(use, "cluster.join_timeout", join) < 0 ||
        set_time(use, "cluster.last_call", numbers[LAST_CALL]) < 0)
        return -1;
    return set_time(use, "cluster.peer_timeout", silence);
}

int torchrun_configure_rendezvous(const struct flag_use *use) {
    double numbers[NUMBERS];
    for (enum number which = 0; which < NUMBERS; which++)
        numbers[which] = NOT_GIVEN;
    char *copy = format_text("%s", use->value), *rest = *strip(copy) ? copy : NULL;
    int result = 0;
    while (result == 0 && rest) {
        char *value = strsep(&rest, ","), *key = strip(strsep(&value, "="));
        result = take_pair(use, key, value ? strip(value) : "", numbers);
    }
    free(copy);
    return result < 0 ? -1 : set_timeouts(use, numbers);
}
