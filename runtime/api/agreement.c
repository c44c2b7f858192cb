/* Whether the ranks are training the same run. Each describes its own in lines of text, so that a
 * difference can be shown. Between steps they compare only a hash. */
#include <inttypes.h>
#include <string.h>

#include "config/base/number.h"
#include "runtime/api/run.h"
#include "runtime/store/checksum.h"

static void describe_run(const accel_run *run, struct buffer *out) {
    buffer_printf(out, "%" PRIu64 " samples\nflags %" PRIu64 "\n", run->options.samples,
                  run->options.flags);
    for (enum setting_id id = FIRST_RUNTIME_SETTING; id < SETTING_COUNT; id++)
        if (settings_has(&run->settings, id))
            buffer_printf(out, "%s = %s\n", setting_table[id].name,
                          settings_text(&run->settings, id));
    for (int group = 0; run->group_factors && group < ACCEL_MAX_GROUPS; group++)
        if (run->group_factors[group] != 1)
            buffer_printf(out, "the factor %s for group %d\n",
                          number_format(run->group_factors[group]).text, group);
    buffer_puts(out, "the factor 1 for all further groups\n");
    const double *rates = (const double *)run->step.own_rates.data;
    for (size_t group = 0; group < run->step.own_rates.size / sizeof *rates; group++)
        buffer_printf(out, "the rate %s for group %zu\n", number_format(rates[group]).text, group);
    buffer_puts(out, "no more rates of its own\n");
    registry_describe(&run->registry, out);
    buffer_puts(out, "no more tensors\n");
}

static int compare_lines(accel_run *run, const char *first, const char *own) {
    while (*first && *own) {
        int first_size = (int)strcspn(first, "\n"), own_size = (int)strcspn(own, "\n");
        if (first_size != own_size || memcmp(first, own, (size_t)own_size) != 0)
            return fail_as(ACCEL_ERROR_MISMATCH, &run->fault,
                           "the ranks %s: rank 0 has \"%.*s\" where rank %d has \"%.*s\"",
                           run->state == RUN_OPENED ? "set up different runs"
                                                    : "have drifted apart",
                           first_size, first, run->link.rank, own_size, own);
        first += first_size + 1;
        own += own_size + 1;
    }
    return 0;
}

int run_check_agreement(accel_run *run) {
    struct buffer own = {0}, first = {0};
    describe_run(run, &own);
    buffer_append(&first, own.data, own.size);
    int result = own.failed ? fail_memory(&run->fault)
                            : collective_broadcast(&run->group.collective, &first, 0, &run->fault);
    if (result == 0)
        result = collective_agree(&run->group.collective, CALL_START,
                                  compare_lines(run, buffer_text(&first), buffer_text(&own)),
                                  &run->fault);
    buffer_free(&own);
    buffer_free(&first);
    return result;
}

uint64_t run_agreement_hash(accel_run *run) {
    if (run->registered.tensors != run->registry.count) {
        struct buffer text = {0};
        registry_describe(&run->registry, &text);
        run->registered.tensors = run->registry.count;
        run->registered.hash = XXH3_64bits(buffer_text(&text), text.size);
        buffer_free(&text);
    }
    return XXH3_64bits_withSeed(buffer_text(&run->step.own_rates), run->step.own_rates.size,
                                run->registered.hash);
}
