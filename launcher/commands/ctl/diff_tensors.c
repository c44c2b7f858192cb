/* Compares two checkpoints' tensors by name, whichever parts hold them. */
#include <string.h>

#include "launcher/commands/ctl/diff.h"

enum { MOST_LISTED = 12 };

struct name {
    enum part_kind kind;
    const char *text;
};

/* What two checkpoints hold under one name. */
struct match {
    struct stored_tensor tensors[2];
    bool has[2];
    bool is_serialised;
};

struct tally {
    uint64_t compared, differing;
    json_t *listed;
};

/* Parameters come first, and the order does not depend on the parts. */
static int by_kind_and_name(const void *left, const void *right) {
    const struct name *a = left, *b = right;
    return a->kind != b->kind ? (int)a->kind - (int)b->kind : strverscmp(a->text, b->text);
}

/* One program may register as a parameter what another registers as state. */
static bool find(const struct checkpoint *checkpoint, struct name name,
                 struct stored_tensor *tensor) {
    enum part_kind other = name.kind == PART_MODEL ? PART_STATE : PART_MODEL;
    return catalog_find(checkpoint->catalogs[name.kind], name.text, tensor) ||
           (name.kind != PART_WORKERS &&
            catalog_find(checkpoint->catalogs[other], name.text, tensor));
}

/* Every name that either checkpoint has, once. The texts belong to the checkpoints. */
static struct name *list_names(const struct checkpoint pair[2], size_t *count) {
    size_t room = 1;
    for (int run = 0; run < 2; run++)
        for (enum part_kind kind = 0; kind < PART_KINDS; kind++)
            room += json_object_size(pair[run].catalogs[kind]);
    struct name *names = allocate(room, sizeof *names);
    for (int run = 0; run < 2; run++) {
        for (enum part_kind kind = 0; kind < PART_KINDS; kind++) {
            const char *text = NULL;
            json_t *entry = NULL;
            json_object_foreach (pair[run].catalogs[kind], text, entry) {
                struct name name = {kind, text};
                if (run == 0 || !find(&pair[0], name, &(struct stored_tensor){0}))
                    names[(*count)++] = name;
            }
        }
    }
    qsort(names, *count, sizeof *names, by_kind_and_name);
    return names;
}

/* A checkpoint does not mark the state that the program has serialised itself. But that is always
 * U8 with one dimension, and never a parameter, so whatever looks the same is taken for it. */
static bool looks_serialised(const struct stored_tensor *tensor) {
    return tensor->layout.type == ACCEL_U8 && tensor->layout.dimensions == 1 &&
           part_kind_of(tensor->file) != PART_MODEL;
}

static struct match match_of(const struct checkpoint pair[2], struct name name) {
    struct match match = {.is_serialised = true};
    for (int run = 0; run < 2; run++) {
        match.has[run] = find(&pair[run], name, &match.tensors[run]);
        match.is_serialised &= !match.has[run] || looks_serialised(&match.tensors[run]);
    }
    return match;
}

static json_t *layout_in(const struct match *match, int run) {
    return match->has[run] ? json_string(layout_describe(&match->tensors[run].layout).text) : NULL;
}

/* `difference` is NULL if the two have no elements that correspond. */
static json_t *describe(const char *name, const struct match *match,
                        const struct element_difference *difference) {
    json_t *row = json_pack("{ss so}", "name", name, "layouts",
                            json_pair(layout_in(match, 0), layout_in(match, 1)));
    if (!difference)
        return row;
    accel_type type = match->tensors[0].layout.type;
    json_object_set_new(row, "elements", json_count(match->tensors[0].bytes / type_size(type)));
    json_object_set_new(row, "differing", json_count(difference->count));
    if (type_is_float(type)) {
        json_t *largest = json_real(difference->largest);
        json_object_set_new(row, "largest", largest ? largest : json_null());
    }
    return row;
}

/* A tensor is read only if its checksums cannot answer, or to say by how much it differs. */
static int add_to_tally(struct tally *tally, const struct checkpoint pair[2], const char *name,
                        const struct match *match, struct fault *fault) {
    const struct stored_tensor *a = &match->tensors[0], *b = &match->tensors[1];
    bool alike = match->has[0] && match->has[1] && layout_equal(&a->layout, &b->layout);
    bool has_checksums = a->has_checksum && b->has_checksum;
    bool would_list = tally->differing < MOST_LISTED;
    tally->compared++;
    if (alike && has_checksums && a->checksum == b->checksum)
        return 0;
    struct element_difference difference = {0};
    if (alike && (would_list || !has_checksums)) {
        if (diff_elements(pair, match->tensors, &difference, fault) < 0)
            return -1;
        if (!has_checksums && difference.count == 0)
            return 0;
    }
    tally->differing++;
    if (would_list)
        json_array_append_new(tally->listed, describe(name, match, alike ? &difference : NULL));
    return 0;
}

static json_t *tally_as_json(const struct tally *tally) {
    return json_pack("{so so so}", "compared", json_count(tally->compared), "differing",
                     json_count(tally->differing), "listed", tally->listed);
}

json_t *diff_tensors(const struct checkpoint pair[2], struct fault *fault) {
    struct tally plain = {.listed = json_array()}, serialised = {.listed = json_array()};
    /* The ranks of jobs with different numbers of workers do not correspond. */
    bool ranks_correspond = pair[0].manifest.workers == pair[1].manifest.workers;
    size_t count = 0, left_out = 0;
    struct name *names = list_names(pair, &count);
    int result = 0;
    for (size_t i = 0; result == 0 && i < count; i++) {
        struct match match = match_of(pair, names[i]);
        if (names[i].kind == PART_WORKERS && !ranks_correspond)
            left_out++;
        else
            result = add_to_tally(match.is_serialised ? &serialised : &plain, pair, names[i].text,
                                  &match, fault);
    }
    free(names);
    json_t *tensors = tally_as_json(&plain);
    json_object_set_new(tensors, "step", json_count(pair[0].manifest.cursor.step));
    json_object_set_new(tensors, "serialised", tally_as_json(&serialised));
    json_object_set_new(tensors, "per_worker_left_out", json_count(left_out));
    if (result == 0)
        return tensors;
    json_decref(tensors);
    return NULL;
}
