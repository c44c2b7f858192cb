#include "runtime/store/parts.h"

#include <stdio.h>
#include <string.h>

#include "config/base/words.h"

#define SUFFIX ".safetensors"
#define SHARD_STEM "optimizer"

static const char *const stems[PART_KINDS] = {"model", "state", "workers"};

struct part_name part_name(enum part_kind kind, unsigned number, unsigned count) {
    struct part_name name;
    if (kind == PART_MODEL && count > 1)
        snprintf(name.text, sizeof name.text, "model-%05u-of-%05u" SUFFIX, number, count);
    else if (number > 1)
        snprintf(name.text, sizeof name.text, "%s-%05u" SUFFIX, stems[kind], number);
    else
        snprintf(name.text, sizeof name.text, "%s" SUFFIX, stems[kind]);
    return name;
}

struct part_name part_name_of_shard(int shard) {
    struct part_name name;
    snprintf(name.text, sizeof name.text, SHARD_STEM "-%05d" SUFFIX, shard + 1);
    return name;
}

static bool has_stem(const char *name, const char *stem) {
    if (!starts_with(name, stem))
        return false;
    name += strlen(stem);
    return strcmp(name + strspn(name, "-0123456789of"), SUFFIX) == 0;
}

enum part_kind part_kind_of(const char *name) {
    if (strlen(name) >= sizeof(struct part_name))
        return PART_UNKNOWN;
    for (enum part_kind kind = 0; kind < PART_KINDS; kind++)
        if (has_stem(name, stems[kind]))
            return kind;
    if (has_stem(name, SHARD_STEM))
        return PART_STATE;
    return strcmp(name, INDEX_NAME) == 0 || strcmp(name, CONFIG_NAME) == 0 ? PART_TEXT
                                                                           : PART_UNKNOWN;
}
