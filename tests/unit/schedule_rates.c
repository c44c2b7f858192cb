/* Learning rates, from the settings that a user would write. */
#include <criterion/criterion.h>
#include <string.h>

#include "config/ini_reader.h"
#include "runtime/api/recipe.h"

static double every_other(void *context, uint64_t tick, uint64_t total) {
    return tick % 2 ? *(const double *)context : (double)total;
}

/* For a run of 32 steps of 16 samples, with the default peak of 0.001. */
static struct schedule resolve(const char *lines, int workers) {
    static double odd_factor = 0.25;
    accel_options options = {
        .samples = 512, .schedule = every_other, .schedule_context = &odd_factor};
    struct buffer text = {0};
    buffer_printf(&text, "[training]\nmicro_batch=4\nglobal_batch=16\n[scheduler]\n%s", lines);
    struct settings settings;
    struct recipe recipe = {0};
    struct fault fault = {{0}};
    cr_assert(settings_init(&settings, &fault) == 0 &&
                  ini_read(&settings, "test", text.data, text.size, &fault) == 0 &&
                  recipe_resolve(&recipe, &settings, &options, workers, NULL, &fault) == 0,
              "%s", fault.text);
    recipe_free(&recipe);
    settings_free(&settings);
    buffer_free(&text);
    return recipe.schedule;
}

/* The rate of the update that follows `updates` others. */
static void expect_rate(const char *lines, int workers, uint64_t updates, double due) {
    struct schedule schedule = resolve(lines, workers);
    /* Some steps were skipped, which must not count. */
    struct cursor cursor = {
        .step = updates + 5, .updates = updates, .samples_applied = 16 * updates};
    double rate = schedule_rate(&schedule, schedule_tick(&schedule, &cursor));
    cr_expect(fabs(rate - due) <= 1e-15, "%s\nafter %zu updates on %d workers: %.17g, not %.17g",
              lines, (size_t)updates, workers, rate, due);
}

Test(schedule, a_cosine_keeps_its_pace_on_any_number_of_workers) {
    static const struct {
        uint64_t update;
        double steps, two_workers, four_workers;
    } table[] = {
        {1, 0, 0, 0},
        {2, 0.000125, 0.00025, 0.0005},
        {3, 0.00025, 0.0005, 0.001},
        {4, 0.000375, 0.00075, 0.0009330127018922195},
        {9, 0.001, 0.00075, 0},
        {10, 0.0009957224306869053, 0.0006294095225512603, 0},
        {32, 4.277569313094809e-06, 0, 0},
    };
    const char *per_worker = "kind=cosine\nwarmup=8\ntotal=32\nunit=worker_steps";
    for (size_t i = 0; i < COUNT_OF(table); i++) {
        uint64_t before = table[i].update - 1;
        for (int workers = 1; workers <= 4; workers++) {
            expect_rate("kind=cosine\nwarmup=8\ntotal=32", workers, before, table[i].steps);
            expect_rate("kind=cosine\nwarmup=128\nunit=samples", workers, before, table[i].steps);
        }
        expect_rate(per_worker, 2, before, table[i].two_workers);
        expect_rate(per_worker, 4, before, table[i].four_workers);
    }
}

/* The rates are those of transformers 5.17.0's get_*_schedule* functions, for 32 training steps. */
static const uint64_t ticks[] = {0, 1, 7, 8, 9, 15, 16, 20, 23, 24, 27, 31, 32};
static const struct {
    const char *lines;
    double rates[COUNT_OF(ticks)];
} references[] = {
    {"kind=constant\nwarmup=8",
     {0.0, 0.000125, 0.000875, 0.001, 0.001, 0.001, 0.001, 0.001, 0.001, 0.001, 0.001, 0.001,
      0.001}},
    {"kind=linear\nwarmup=8",
     {0.0, 0.000125, 0.000875, 0.001, 0.0009583333333333334, 0.0007083333333333334,
      0.0006666666666666666, 0.0005, 0.000375, 0.0003333333333333333, 0.00020833333333333335,
      4.1666666666666665e-05, 0.0}},
    {"kind=cosine\nwarmup=8",
     {0.0, 0.000125, 0.000875, 0.001, 0.0009957224306869053, 0.0008043807145043603, 0.00075, 0.0005,
      0.0003086582838174551, 0.0002500000000000001, 0.00010332332985438247, 4.277569313094809e-06,
      0.0}},
    {"kind=cosine\nwarmup=8\nfinal_ratio=0.1",
     {0.0, 0.000125, 0.000875, 0.001, 0.0009961501876182147, 0.0008239426430539243,
      0.0007750000000000001, 0.00055, 0.0003777924554357096, 0.00032500000000000015,
      0.00019299099686894422, 0.00010384981238178534, 0.0001}},
    {"kind=polynomial\nwarmup=8\npower=2.5\nfinal_ratio=0.01",
     {0.0, 0.000125, 0.000875, 0.001, 0.0009000751586496769, 0.0004280511223835031,
      0.0003692584956081996, 0.00018500892834367053, 9.525372503202388e-05, 7.350852961085886e-05,
      2.96124613690001e-05, 1.0350838374617382e-05, 1e-05}},
    {"kind=inverse_sqrt\nwarmup=8",
     {0.0, 0.000125, 0.000875, 0.001, 0.0009428090415820635, 0.0007302967433402215,
      0.0007071067811865475, 0.0006324555320336759, 0.0005897678246195886, 0.0005773502691896259,
      0.0005443310539518174, 0.000508000508000762, 0.0005}},
    {"kind=inverse_sqrt\nwarmup=8\ntimescale=100",
     {0.0, 0.000125, 0.000875, 0.001, 0.0009950371902099893, 0.0009667364890456636,
      0.0009622504486493761, 0.0009449111825230679, 0.0009325048082403138, 0.0009284766908852594,
      0.0009166984970282113, 0.0009016696346674323, 0.0008980265101338745}},
    {"kind=inverse_sqrt",
     {0.001, 0.0009999500037496877, 0.0009996501836428782, 0.000999600239840112,
      0.0009995503035223668, 0.000999250842696695, 0.0009992009587217892, 0.0009990014975043671,
      0.0009988519799554486, 0.0009988021556890526, 0.0009986527276135589, 0.0009984535944654947,
      0.0009984038297885898}},
    {"kind=cosine_restarts\nwarmup=8\ncycles=3",
     {0.0, 0.000125, 0.000875, 0.001, 0.0009619397662556434, 3.806023374435663e-05, 0.001, 0.0005,
      3.806023374435663e-05, 0.001, 0.000691341716182545, 3.806023374435663e-05, 0.0}},
    {"kind=warmup_stable_decay\nwarmup=8\ndecay=10",
     {0.0, 0.000125, 0.000875, 0.001, 0.001, 0.001, 0.001, 0.001, 0.0009755282581475768,
      0.0009045084971874737, 0.0005, 2.4471741852423235e-05, 0.0}},
};

Test(schedule, every_kind_matches_transformers) {
    for (size_t i = 0; i < COUNT_OF(references); i++)
        for (size_t at = 0; at < COUNT_OF(ticks); at++)
            expect_rate(references[i].lines, 3, ticks[at], references[i].rates[at]);
}

Test(schedule, past_its_end_a_schedule_holds_its_last_value) {
    for (size_t i = 0; i < COUNT_OF(references); i++) {
        struct schedule schedule = resolve(references[i].lines, 1);
        bool ends =
            !strstr(references[i].lines, "constant") && !strstr(references[i].lines, "sqrt");
        cr_expect_not(schedule_is_over(&schedule, 31));
        cr_expect_eq(schedule_is_over(&schedule, 32), ends);
        for (uint64_t tick = 33; ends && tick < 100; tick++)
            cr_expect(schedule_rate(&schedule, tick) == schedule_rate(&schedule, 32));
    }
}

/* Here alone transformers differs: its warm-up would start from the final rate. */
Test(schedule, warmup_stable_decay_climbs_from_zero_whatever_its_final_ratio) {
    const char *lines = "kind=warmup_stable_decay\nwarmup=8\ndecay=10\nfinal_ratio=0.1";
    expect_rate(lines, 1, 0, 0);
    expect_rate(lines, 1, 23, 0.0009779754323328191);
    expect_rate(lines, 1, 31, 0.00012202456766718093);
    expect_rate(lines, 1, 32, 0.0001);
}

Test(schedule, a_warm_up_as_long_as_the_run_or_longer_stays_finite) {
    expect_rate("kind=cosine\nwarmup=32", 1, 31, 0.001 * 31 / 32);
    expect_rate("kind=cosine\nwarmup=32", 1, 32, 0);
    expect_rate("kind=cosine\nwarmup=64", 1, 16, 0.00025);
    expect_rate("kind=cosine\nwarmup=64", 1, 100, 0.0005);
}

Test(schedule, scaling_follows_the_global_batch_and_not_the_workers) {
    expect_rate("scale=linear\nreference_batch=4", 3, 0, 0.004);
    expect_rate("scale=sqrt\nreference_batch=4", 3, 0, 0.002);
    expect_rate("reference_batch=4", 3, 0, 0.001);
}

Test(schedule, a_callback_takes_over_after_the_warm_up) {
    expect_rate("kind=custom\nwarmup=2", 1, 1, 0.0005);
    expect_rate("kind=custom\nwarmup=2", 1, 2, 0.032);
    expect_rate("kind=custom\nwarmup=2", 1, 3, 0.00025);
    expect_rate("kind=custom\nwarmup=2", 1, 33, 0.032);
}
