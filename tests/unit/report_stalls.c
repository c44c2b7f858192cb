#include <criterion/criterion.h>

#include "config/base/clock.h"
#include "launcher/report/report.h"

static void expect_place(enum service service, uint64_t step, uint64_t total, const char *place) {
    struct sample sample = {.presence = RANK_LINKED,
                            .stage = STAGE_TRAINING,
                            .service = service,
                            .phase = PHASE_COMPUTE,
                            .step = step,
                            .total_steps = total};
    struct rank_record worker = {.host = "node-a"};
    struct outcome outcome = {.world = 1,
                              .workers = &worker,
                              .samples = &sample,
                              .health = {.blamed = &(bool){true}, .waiting = &(bool){false}}};
    struct buffer text = {0}, expected = {0};
    report_finding(&outcome, &(struct finding){.kind = FOUND_HANG, .stalled_ns = 20 * NS_PER_S},
                   &text);
    buffer_printf(&expected, "rank 0 (node-a, pid 0) has been in \"compute\" for 20 s %s", place);
    cr_expect_str_eq(buffer_text(&text), buffer_text(&expected));
    buffer_free(&text);
    buffer_free(&expected);
}

Test(stalls, one_after_the_last_step_is_not_placed_in_a_further_one) {
    expect_place(SERVICE_FULL, 13, 14, "at step 14");
    expect_place(SERVICE_FULL, 14, 14, "after the last step");
}

Test(stalls, no_step_is_the_last_where_the_end_is_not_known) {
    expect_place(SERVICE_FULL, 0, 0, "at step 1");
    expect_place(SERVICE_WATCH, 14, 14, "at step 15");
}
