/* The findings of `accel-ctl diff`, in words. */
#include "config/base/number.h"
#include "launcher/commands/ctl/diff.h"

struct page {
    const char *const *folders;
    struct buffer text;
};

static double number_in(const json_t *pair, size_t run) {
    return json_number_value(json_array_get(pair, run));
}

static void add_value(struct page *page, const json_t *value, const char *for_null) {
    if (json_is_number(value))
        buffer_printf(&page->text, "%s", number_format(json_number_value(value)).text);
    else if (json_is_boolean(value))
        buffer_printf(&page->text, "%s", json_is_true(value) ? "true" : "false");
    else
        buffer_printf(&page->text, "%s",
                      json_is_string(value) ? json_string_value(value) : for_null);
}

/* "  NAME: 1 in A, 2 in B" */
static void add_pair(struct page *page, const char *name, const json_t *pair,
                     const char *for_null) {
    buffer_printf(&page->text, "  %s: ", name);
    for (size_t run = 0; run < 2; run++) {
        add_value(page, json_array_get(pair, run), for_null);
        buffer_printf(&page->text, " in %s%s", page->folders[run], run == 0 ? ", " : "\n");
    }
}

static void add_pairs(struct page *page, json_t *pairs, const char *for_null) {
    const char *name = NULL;
    json_t *pair = NULL;
    json_object_foreach (pairs, name, pair) {
        add_pair(page, name, pair, for_null);
    }
}

static void add_agreement(struct page *page, const json_t *steps) {
    double from = number_at(steps, "from"), to = number_at(steps, "to");
    double missing = to - from + 1 - number_at(steps, "agreeing");
    if (from > 1)
        buffer_printf(&page->text, "The steps agree from step %.0f up to step %.0f", from, to);
    else
        buffer_printf(&page->text, "The steps agree up to step %.0f", to);
    if (missing > 0)
        buffer_printf(&page->text, ", apart from %.0f that one of the runs has no line for",
                      missing);
    buffer_printf(&page->text, ".\n");
}

static void add_steps(struct page *page, const json_t *steps) {
    const json_t *last = json_object_get(steps, "last");
    bool agree = number_at(steps, "agreeing") > 0;
    if (agree)
        add_agreement(page, steps);
    if (json_is_integer(json_object_get(steps, "part_at"))) {
        double step = number_at(steps, "part_at");
        if (agree || step <= 1)
            buffer_printf(&page->text, "The runs part at step %.0f:\n", step);
        else
            buffer_printf(&page->text, "The runs differ at step %.0f, the first that both have:\n",
                          step);
        /* A skipped step has no loss, and the file writes that as it does a NaN. */
        add_pairs(page, json_object_get(steps, "figures"), "null");
        return;
    }
    if (!agree)
        buffer_printf(&page->text, "The metrics have no step in common.\n");
    if (number_in(last, 0) != number_in(last, 1))
        add_pair(page, "last step", last, "");
}

static void add_entries(struct page *page, const json_t *manifests, const char *key) {
    const json_t *steps = json_object_get(manifests, "steps");
    json_t *entries = json_object_get(manifests, key);
    bool differ = json_object_size(entries) > 0;
    buffer_printf(&page->text, "%s in the %s", differ ? "Differences" : "No difference", key);
    if (number_in(steps, 0) == number_in(steps, 1))
        buffer_printf(&page->text, " at step %.0f", number_in(steps, 0));
    else
        buffer_printf(&page->text, " at steps %.0f and %.0f", number_in(steps, 0),
                      number_in(steps, 1));
    buffer_printf(&page->text, "%s\n", differ ? ":" : ".");
    add_pairs(page, entries, "absent");
}

static void add_manifests(struct page *page, const json_t *manifests) {
    if (json_is_null(manifests)) {
        buffer_printf(
            &page->text,
            "Settings and environment are not compared: that takes a checkpoint of each run.\n");
        return;
    }
    add_entries(page, manifests, "settings");
    add_entries(page, manifests, "environment");
    const json_t *workers = json_object_get(manifests, "workers");
    if (number_in(workers, 0) != number_in(workers, 1))
        buffer_printf(
            &page->text, "Workers: %.0f in %s, %.0f in %s, which counts as no difference.\n",
            number_in(workers, 0), page->folders[0], number_in(workers, 1), page->folders[1]);
}

static void add_tensor(struct page *page, const json_t *row) {
    const json_t *largest = json_object_get(row, "largest");
    if (!json_object_get(row, "elements")) {
        add_pair(page, text_at(row, "name"), json_object_get(row, "layouts"), "absent");
        return;
    }
    buffer_printf(&page->text, "  %s: %.0f of %.0f element%s", text_at(row, "name"),
                  number_at(row, "differing"), number_at(row, "elements"),
                  plural((uint64_t)number_at(row, "elements")));
    if (json_is_null(largest))
        buffer_printf(&page->text, ", by an amount that is not finite");
    else if (largest)
        buffer_printf(&page->text, ", by up to %.6g", json_number_value(largest));
    buffer_printf(&page->text, "\n");
}

static void add_tally(struct page *page, const json_t *tally) {
    const json_t *listed = json_object_get(tally, "listed");
    for (size_t i = 0; i < json_array_size(listed); i++)
        add_tensor(page, json_array_get(listed, i));
    double rest = number_at(tally, "differing") - (double)json_array_size(listed);
    if (rest > 0)
        buffer_printf(&page->text, "  and %.0f more\n", rest);
}

static void add_tensors(struct page *page, const json_t *tensors) {
    if (json_is_null(tensors)) {
        buffer_printf(
            &page->text,
            "Tensors are not compared: the runs have no usable checkpoints of the same step.\n");
        return;
    }
    if (number_at(tensors, "differing") > 0)
        buffer_printf(
            &page->text,
            "The first checkpoints whose tensors differ are of step %.0f, in %.0f of %.0f:\n",
            number_at(tensors, "step"), number_at(tensors, "differing"),
            number_at(tensors, "compared"));
    else
        buffer_printf(&page->text,
                      "The tensors are equal at step %.0f, the newest that could be compared.\n",
                      number_at(tensors, "step"));
    add_tally(page, tensors);
    const json_t *serialised = json_object_get(tensors, "serialised");
    if (number_at(serialised, "differing") > 0)
        buffer_printf(&page->text, "Serialised state differs, which does not count, since it can "
                                   "hold wall-clock times:\n");
    add_tally(page, serialised);
    if (number_at(tensors, "per_worker_left_out") > 0)
        buffer_printf(&page->text,
                      "Per-worker state is not compared, since the numbers of workers differ.\n");
}

void diff_print(const char *const *folders, const json_t *findings) {
    struct page page = {.folders = folders};
    add_steps(&page, json_object_get(findings, "steps"));
    add_manifests(&page, json_object_get(findings, "manifests"));
    add_tensors(&page, json_object_get(findings, "tensors"));
    const json_t *problems = json_object_get(findings, "problems");
    for (size_t i = 0; i < json_array_size(problems); i++)
        buffer_printf(&page.text, "Passed over: %s\n",
                      json_string_value(json_array_get(problems, i)));
    print_text(buffer_text(&page.text));
    buffer_free(&page.text);
}
