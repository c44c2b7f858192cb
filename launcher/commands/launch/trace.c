#include "launcher/commands/launch/trace.h"

#include <inttypes.h>
#include <string.h>

#include "runtime/protocol/trial.h"

static json_t *step_in(const struct trace *trace, uint64_t step, bool adds) {
    char key[24];
    snprintf(key, sizeof key, "%" PRIu64, step);
    if (adds && !json_object_get(trace->steps, key))
        json_object_set_new(trace->steps, key, json_pack("{s{}}", "tensors"));
    return json_object_get(trace->steps, key);
}

static void note_split(struct trace *trace, const char *tensor, uint64_t step, int rank) {
    if (trace->split.tensor && trace->split.step <= step)
        return;
    free(trace->split.tensor);
    trace->split.tensor = format_text("%s", tensor);
    trace->split.step = step;
    trace->split.rank = rank;
}

static void take_tensors(struct trace *trace, uint64_t step, json_t *tensors, int rank) {
    json_t *known = json_object_get(step_in(trace, step, true), "tensors"), *digest = NULL;
    const char *name = NULL;
    json_object_foreach (tensors, name, digest) {
        if (!json_object_get(known, name))
            json_object_set(known, name, digest);
        else if (!json_equal(json_object_get(known, name), digest))
            note_split(trace, name, step, rank);
    }
    trace->first = min_u64(trace->first, step);
    trace->last = max_u64(trace->last, step);
}

static void take_line(struct trace *trace, json_t *line, int rank) {
    uint64_t step = (uint64_t)json_integer_value(json_object_get(line, "step"));
    const json_t *data = json_object_get(line, "data"),
                 *ours = json_object_get(trace->about, "data");
    if (json_object_get(line, "tensors"))
        take_tensors(trace, step, json_object_get(line, "tensors"), rank);
    else if (json_object_get(line, "loss"))
        json_object_set(step_in(trace, step, true), "loss", json_object_get(line, "loss"));
    else if (!trace->about)
        trace->about = json_incref(line);
    else if (data && ours && !json_equal(data, ours) && trace->other_data == 0)
        trace->other_data = rank;
}

void trace_read(struct trace *trace, const char *folder, int workers) {
    *trace = (struct trace){.steps = json_object(), .first = UINT64_MAX};
    for (int rank = 0; rank < workers; rank++) {
        FILE *file = fopen(path_join(folder, trace_name_of(rank).text).text, "re");
        for (json_t *line; file && (line = json_loadf(file, JSON_DISABLE_EOF_CHECK, NULL));
             json_decref(line))
            take_line(trace, line, rank);
        if (file)
            fclose(file);
    }
}

void trace_free(struct trace *trace) {
    json_decref(trace->about);
    json_decref(trace->steps);
    free(trace->split.tensor);
    *trace = (struct trace){0};
}

bool trace_has_changed(const struct trace *trace) {
    return !json_equal(json_object_get(step_in(trace, trace->first, false), "tensors"),
                       json_object_get(step_in(trace, trace->last, false), "tensors"));
}

/* Counts those of `tensors` that `others` lacks, and with `compares` those that it has otherwise.
 */
static void count_differences(json_t *tensors, const json_t *others, bool compares,
                              struct parting *parting) {
    const char *name = NULL;
    json_t *digest = NULL;
    json_object_foreach (tensors, name, digest) {
        const json_t *other = json_object_get(others, name);
        if (other && (!compares || json_equal(digest, other)))
            continue;
        parting->tensor = parting->tensors++ == 0 ? name : parting->tensor;
    }
}

bool trace_find_parting(const struct trace *one, const struct trace *other,
                        struct parting *parting) {
    *parting = (struct parting){0};
    uint64_t last = min_u64(one->last, other->last);
    for (uint64_t step = max_u64(one->first, other->first); step <= last && !parting->tensor;
         step++) {
        json_t *ours = step_in(one, step, false), *theirs = step_in(other, step, false);
        const json_t *loss = json_object_get(ours, "loss"), *its = json_object_get(theirs, "loss");
        if (parting->loss_step == 0 && loss && its && !json_equal(loss, its))
            parting->loss_step = step;
        ours = json_object_get(ours, "tensors");
        theirs = json_object_get(theirs, "tensors");
        count_differences(ours, theirs, true, parting);
        count_differences(theirs, ours, false, parting);
        parting->step = step;
    }
    return parting->tensor || parting->loss_step > 0;
}
