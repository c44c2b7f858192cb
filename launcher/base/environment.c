#include "launcher/base/environment.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "launcher/base/support.h"

/* `name` may go on with "=value". */
static struct assignment *find(const struct environment *environment, const char *name) {
    size_t size = strcspn(name, "=");
    for (size_t i = 0; i < environment->count; i++) {
        const char *text = environment->list[i].text;
        if (strncmp(text, name, size) == 0 && (text[size] == '=' || text[size] == '\0'))
            return &environment->list[i];
    }
    return NULL;
}

void environment_set(struct environment *environment, const char *name, const char *value,
                     const char *origin) {
    char *text = value ? format_text("%s=%s", name, value) : format_text("%s", name);
    struct assignment *assignment = find(environment, name);
    if (assignment) {
        free(assignment->text);
    } else {
        environment->list = must_have(
            reallocarray(environment->list, environment->count + 1, sizeof *environment->list));
        assignment = &environment->list[environment->count++];
    }
    *assignment = (struct assignment){text, origin};
}

void environment_set_number(struct environment *environment, const char *name, int64_t value) {
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, value);
    environment_set(environment, name, text, "the plan");
}

bool environment_mentions(const struct environment *environment, const char *name) {
    return find(environment, name) != NULL;
}

const char *environment_get(const struct environment *environment, const char *name) {
    const struct assignment *assignment = find(environment, name);
    if (!assignment)
        return getenv(name);
    const char *equals = strchr(assignment->text, '=');
    return equals ? equals + 1 : NULL;
}

char **environment_compose(const struct environment *shared, const struct environment *own) {
    size_t inherited = 0, count = 0;
    while (environ[inherited])
        inherited++;
    char **all = allocate(inherited + shared->count + own->count + 1, sizeof *all);
    for (size_t i = 0; i < inherited; i++)
        if (!find(shared, environ[i]) && !find(own, environ[i]))
            all[count++] = environ[i];
    for (size_t i = 0; i < shared->count; i++)
        if (strchr(shared->list[i].text, '=') && !find(own, shared->list[i].text))
            all[count++] = shared->list[i].text;
    for (size_t i = 0; i < own->count; i++)
        if (strchr(own->list[i].text, '='))
            all[count++] = own->list[i].text;
    return all;
}

void environment_free(struct environment *environment) {
    for (size_t i = 0; i < environment->count; i++)
        free(environment->list[i].text);
    free(environment->list);
    *environment = (struct environment){0};
}
