/* `accel-ctl diff`: where two runs part. Only their results, the steps and the tensors, decide the
 * exit status. Settings and the environment are shown because they may explain a difference. */
#include "launcher/commands/ctl/diff.h"

#include <stdio.h>
#include <string.h>

/* As diff(1) has them. */
enum { RUNS_AGREE = 0, RUNS_PART = 1, TROUBLE = 2 };

void diff_note_problem(struct comparison *comparison, const struct fault *fault) {
    json_t *problem = json_text(fault->text, strlen(fault->text));
    bool is_new = true;
    for (size_t i = 0; i < json_array_size(comparison->problems); i++)
        is_new &= !json_equal(problem, json_array_get(comparison->problems, i));
    if (is_new)
        json_array_append(comparison->problems, problem);
    json_decref(problem);
}

static int judge(const struct comparison *comparison, const json_t *findings) {
    const json_t *steps = json_object_get(findings, "steps");
    const json_t *tensors = json_object_get(findings, "tensors");
    if (json_is_integer(json_object_get(steps, "part_at")) || number_at(tensors, "differing") > 0)
        return RUNS_PART;
    if (comparison->has_trouble) {
        complain("cannot tell whether the runs part, since some of their files could not be used");
        return TROUBLE;
    }
    if (number_at(steps, "agreeing") == 0 && number_at(tensors, "compared") == 0) {
        complain("nothing to compare: the runs have no step and no checkpoint in common");
        return TROUBLE;
    }
    return RUNS_AGREE;
}

int ctl_diff(const struct wish *wish) {
    /* Findings that came out short for want of memory would pass for agreement. */
    end_when_memory_runs_out();
    struct comparison comparison = {.folders = wish->folders, .problems = json_array()};
    json_t *findings = json_pack("{so}", "steps", diff_steps(&comparison));
    diff_checkpoints(&comparison, findings);
    json_object_set_new(findings, "problems", comparison.problems);
    if (wish->json) {
        /* print_json rounds to eight digits, and two runs may part in the last bit. */
        json_dumpf(findings, stdout, JSON_COMPACT | JSON_ENSURE_ASCII);
        putchar('\n');
    } else {
        diff_print(wish->folders, findings);
    }
    fflush(stdout);
    int status = judge(&comparison, findings);
    json_decref(findings);
    return status;
}
