/* Chooses the checkpoints that `accel-ctl diff` reports on: the earliest pair of one step whose
 * tensors differ, or else the newest pair.
 *
 * The search goes by the recorded checksums, so that it need not read every checkpoint of two long
 * runs. But a checksum tells what was written, not what the disk holds now. So a pair is reported
 * only after every byte of it has been verified, and the search goes on if that fails. */
#include "launcher/commands/ctl/chosen.h"
#include "launcher/commands/ctl/diff.h"

struct search {
    struct comparison *comparison;
    uint64_t *steps; /* that both runs have a checkpoint of, earliest first */
    size_t count;
    uint64_t newest_unusable;
    bool has_unusable;
};

static int earliest_first(const void *left, const void *right) {
    const struct entry *a = left, *b = right;
    return (a->step > b->step) - (a->step < b->step);
}

static struct listing list_by_step(struct comparison *comparison, int run) {
    struct path folder = path_join(comparison->folders[run], CHECKPOINTS_FOLDER);
    struct listing listing;
    struct fault fault;
    if (listing_read(&listing, folder.text, &fault) < 0) {
        diff_note_problem(comparison, &fault);
        comparison->has_trouble = true;
    }
    if (listing.count > 0)
        qsort(listing.entries, listing.count, sizeof *listing.entries, earliest_first);
    return listing;
}

static void find_common_steps(struct search *search, const struct listing listings[2]) {
    search->steps = allocate(listings[0].count + 1, sizeof *search->steps);
    for (size_t i = 0, k = 0; i < listings[0].count && k < listings[1].count;) {
        uint64_t one = listings[0].entries[i].step, other = listings[1].entries[k].step;
        if (one == other)
            search->steps[search->count++] = one;
        i += one <= other;
        k += other <= one;
    }
}

static void pass_over(struct search *search, uint64_t step, const struct fault *fault) {
    diff_note_problem(search->comparison, fault);
    search->newest_unusable = max_u64(search->newest_unusable, step);
    search->has_unusable = true;
}

static bool open_one(struct search *search, int run, uint64_t step, bool verifies,
                     struct checkpoint *checkpoint) {
    struct fault fault;
    int result = chosen_open(checkpoint, search->comparison->folders[run], step, &fault);
    if (result == 0 && verifies &&
        (result = checkpoint_verify(checkpoint, true, NULL, &fault)) < 0) {
        fault_set(&fault, "%s cannot be used: %s", checkpoint->path.text, fault.text);
        checkpoint_close(checkpoint);
    }
    if (result < 0)
        pass_over(search, step, &fault);
    return result == 0;
}

/* The tensors' findings at a step, or NULL if its pair of checkpoints has been passed over. */
static json_t *compare_at(struct search *search, uint64_t step, bool verifies) {
    struct checkpoint pair[2];
    bool is_open[2];
    for (int run = 0; run < 2; run++)
        is_open[run] = open_one(search, run, step, verifies, &pair[run]);
    json_t *tensors = NULL;
    struct fault fault;
    if (is_open[0] && is_open[1] && !(tensors = diff_tensors(pair, &fault)))
        pass_over(search, step, &fault);
    for (int run = 0; run < 2; run++)
        if (is_open[run])
            checkpoint_close(&pair[run]);
    return tensors;
}

static json_t *find_tensors(struct search *search) {
    size_t equal = 0; /* the steps that seem equal are gathered at the front */
    for (size_t i = 0; i < search->count; i++) {
        json_t *tensors = compare_at(search, search->steps[i], false);
        bool differ = number_at(tensors, "differing") > 0;
        if (tensors && !differ)
            search->steps[equal++] = search->steps[i];
        json_decref(tensors);
        if (differ && (tensors = compare_at(search, search->steps[i], true)))
            return tensors;
    }
    json_t *tensors = NULL;
    while (!tensors && equal > 0)
        tensors = compare_at(search, search->steps[--equal], true);
    /* Equal tensors answer for the steps before them, but not for a later one. */
    if (search->has_unusable && (!tensors || search->newest_unusable > search->steps[equal]))
        search->comparison->has_trouble = true;
    return tensors;
}

/* Opens the newest usable checkpoint of a step up to `limit`. */
static bool open_newest(struct comparison *comparison, int run, const struct listing *listing,
                        uint64_t limit, struct checkpoint *checkpoint) {
    for (size_t i = listing->count; i-- > 0;) {
        struct fault fault;
        uint64_t step = listing->entries[i].step;
        if (step > limit)
            continue;
        if (chosen_open(checkpoint, comparison->folders[run], step, &fault) == 0)
            return true;
        diff_note_problem(comparison, &fault);
    }
    return false;
}

bool diff_open_newest(struct comparison *comparison, int run, struct checkpoint *checkpoint) {
    struct listing listing = list_by_step(comparison, run);
    bool is_open = open_newest(comparison, run, &listing, UINT64_MAX, checkpoint);
    listing_free(&listing);
    return is_open;
}

/* Settings can change at a resume, so those that explain differing tensors are in the same
 * checkpoints. Without such tensors, the newest settings are the likeliest to explain the steps. */
static json_t *find_manifests(struct comparison *comparison, const struct listing listings[2],
                              const json_t *tensors) {
    uint64_t limit = number_at(tensors, "differing") > 0
                         ? (uint64_t)json_integer_value(json_object_get(tensors, "step"))
                         : UINT64_MAX;
    struct checkpoint pair[2];
    bool is_open[2];
    for (int run = 0; run < 2; run++)
        is_open[run] = open_newest(comparison, run, &listings[run], limit, &pair[run]);
    json_t *manifests = is_open[0] && is_open[1]
                            ? diff_manifests(&pair[0].manifest, &pair[1].manifest)
                            : json_null();
    for (int run = 0; run < 2; run++)
        if (is_open[run])
            checkpoint_close(&pair[run]);
    return manifests;
}

void diff_checkpoints(struct comparison *comparison, json_t *findings) {
    struct listing listings[2];
    for (int run = 0; run < 2; run++)
        listings[run] = list_by_step(comparison, run);
    struct search search = {.comparison = comparison};
    find_common_steps(&search, listings);
    json_t *tensors = find_tensors(&search);
    json_object_set_new(findings, "manifests", find_manifests(comparison, listings, tensors));
    json_object_set_new(findings, "tensors", tensors ? tensors : json_null());
    free(search.steps);
    for (int run = 0; run < 2; run++)
        listing_free(&listings[run]);
}
