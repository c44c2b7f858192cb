#include "launcher/net/hostlist.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "config/encoding.h"

#define SEPARATORS ", \t\r\n"
#define DIGITS "0123456789"

enum { MOST_DIGITS = 9, MOST_BRACKETS = 8, LARGEST_HOST_FILE = 4 * 1024 * 1024 };

/* One pair of brackets, and the number that it stands for at the moment. */
struct wheel {
    const char *open, *next; /* `next` is at the comma or bracket after the current range */
    long value, last;
    int width;
};

static bool read_number(const char **text, long *value) {
    size_t size = strspn(*text, DIGITS);
    *value = strtol(*text, NULL, 10);
    *text += size;
    return size > 0 && size <= MOST_DIGITS;
}

/* Reads the range that follows `at`. */
static bool enter_range(struct wheel *wheel, const char *at) {
    wheel->next = at + 1;
    wheel->width = (int)strspn(wheel->next, DIGITS);
    if (!read_number(&wheel->next, &wheel->value))
        return false;
    wheel->last = wheel->value;
    if (*wheel->next == '-' && (wheel->next++, !read_number(&wheel->next, &wheel->last)))
        return false;
    return wheel->last >= wheel->value && (*wheel->next == ',' || *wheel->next == ']');
}

/* Checks one item, and sets its wheels to their first values. Returns its end, or NULL. */
static const char *read_item(const char *text, struct wheel *wheels, int *wheel_count,
                             uint64_t *hosts) {
    static const char plain[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ._-" DIGITS;
    /* A name that began with a dash would be an option to ssh. */
    if (*text == '-')
        return NULL;
    for (*hosts = 1; *(text += strspn(text, plain)) == '['; text++) {
        if (*wheel_count == MOST_BRACKETS)
            return NULL;
        struct wheel *wheel = &wheels[(*wheel_count)++];
        uint64_t values = 0;
        for (wheel->open = text; *text != ']'; text = wheel->next) {
            if (!enter_range(wheel, text))
                return NULL;
            values += (uint64_t)(wheel->last - wheel->value) + 1;
        }
        *hosts = min_u64(*hosts * min_u64(values, MOST_HOSTS + 1), MOST_HOSTS + 1);
        enter_range(wheel, wheel->open);
    }
    return *text == '\0' || strchr(SEPARATORS, *text) ? text : NULL;
}

/* The last wheel turns fastest. */
static void turn(struct wheel *wheels, int count) {
    for (int i = count - 1; i >= 0; i--) {
        struct wheel *wheel = &wheels[i];
        if (wheel->value++ < wheel->last)
            return;
        bool wraps = *wheel->next == ']';
        enter_range(wheel, wraps ? wheel->open : wheel->next);
        if (!wraps)
            return;
    }
}

static void append_name(struct buffer *names, const char *text, const char *end,
                        const struct wheel *wheels, int count) {
    for (int i = 0; i < count; i++) {
        buffer_printf(names, "%.*s%0*ld", (int)(wheels[i].open - text), text, wheels[i].width,
                      wheels[i].value);
        text = strchr(wheels[i].open, ']') + 1;
    }
    buffer_printf(names, "%.*s%c", (int)(end - text), text, 0);
}

int hostlist_expand(struct hostlist *hosts, const char *text, struct fault *fault) {
    for (const char *end = NULL; *(text += strspn(text, SEPARATORS)); text = end) {
        struct wheel wheels[MOST_BRACKETS];
        int wheel_count = 0;
        uint64_t count = 0;
        end = read_item(text, wheels, &wheel_count, &count);
        if (!end)
            return fail(fault, "\"%.60s\" is no list of hosts, such as a,b[01-04,7]", text);
        if (count > (uint64_t)(MOST_HOSTS - hosts->count))
            return fail(fault, "\"%.60s\" makes more than %d hosts", text, MOST_HOSTS);
        for (; count > 0; count--, hosts->count++, turn(wheels, wheel_count)) {
            size_t start = hosts->names.size;
            append_name(&hosts->names, text, end, wheels, wheel_count);
            if (hosts->names.failed || hosts->names.size - start > LONGEST_HOST + 1)
                return fail(fault, "a name in \"%.60s\" is over %d bytes", text, LONGEST_HOST);
        }
    }
    return 0;
}

int hostlist_read(struct hostlist *hosts, const char *path, struct fault *fault) {
    struct buffer text = {0};
    int result = encoding_read_file(path, LARGEST_HOST_FILE, &text, fault);
    for (char *rest = text.data; result == 0 && rest;) {
        char *line = strsep(&rest, "\n");
        line += strspn(line, " \t");
        line[strcspn(line, " \t#")] = '\0';
        result = hostlist_expand(hosts, line, fault);
    }
    buffer_free(&text);
    return result;
}
