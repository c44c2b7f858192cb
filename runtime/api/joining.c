/* A replacement's way into the run. It is alone until accel_start, where it waits until the others
 * take it in. It then gets from a peer all that a resume would get from a checkpoint. */
#include <stdlib.h>
#include <string.h>

#include "config/base/clock.h"
#include "runtime/api/overrides.h"
#include "runtime/api/run.h"
#include "runtime/api/signals.h"
#include "runtime/recovery/donors.h"
#include "runtime/recovery/environment.h"

struct figures {
    struct consensus shared;
    struct findings findings;
    struct saver_legacy saver;
    uint64_t flags, dealing;
};

enum { FIGURES, MANIFEST, RATES, JOURNAL, PIECES };

/* What a replacement holds from the transfer until it has made use of it. */
struct inheritance {
    struct buffer pieces[PIECES], opaque;
    struct manifest manifest;
};

void run_write_briefing(const accel_run *run, struct buffer *out) {
    const struct topology *whole = &run->group.whole;
    json_t *spans = json_array(); /* of machines in a row that have the same number of workers */
    for (int machine = 0, first = 0; machine < whole->machines; machine++) {
        int workers = topology_workers_on(whole, machine);
        if (machine + 1 < whole->machines && topology_workers_on(whole, machine + 1) == workers)
            continue;
        out->failed |=
            json_array_append_new(spans, json_pack("[ii]", machine + 1 - first, workers)) < 0;
        first = machine + 1;
    }
    json_t *briefing = json_pack(
        "{so so sO*}", "spans", spans, "chosen", overrides_record(&run->settings), "reference",
        json_object_get(run->recipe.resolved, setting_table[TRAINING_REFERENCE_WORKERS].name));
    char *text = json_dumps(briefing, JSON_COMPACT);
    out->failed |= !text;
    buffer_puts(out, text ? text : "");
    free(text);
    json_decref(briefing);
}

int run_read_briefing(accel_run *run) {
    struct recovery *recovery = &run->recovery;
    recovery->is_on = recovery->lacks_state = recovery->is_alone = true;
    recovery->present = (struct members){.group = GROUP_OF_ONE, .count = 1};
    json_t *briefing = json_loads(run->link.briefing, 0, NULL), *span = NULL;
    struct topology *whole = &run->group.whole;
    int *firsts = (int *)whole->firsts;
    size_t i = 0;
    json_array_foreach (json_object_get(briefing, "spans"), i, span) {
        int machines = 0, workers = 0;
        json_unpack(span, "[ii]", &machines, &workers);
        for (; machines > 0 && whole->machines < run->link.workers; machines--, whole->machines++)
            firsts[whole->machines + 1] = firsts[whole->machines] + workers;
    }
    json_decref(briefing);
    return topology_workers(whole) == run->link.workers
               ? 0
               : run_give_up_because(run, "a replacement could not read the launcher's briefing");
}

int run_recall_briefing(accel_run *run) {
    json_t *briefing = json_loads(run->link.briefing, 0, NULL);
    struct buffer kept = {0};
    int result = briefing
                     ? overrides_recall(&run->settings, json_object_get(briefing, "chosen"),
                                        json_string_value(json_object_get(briefing, "reference")),
                                        &kept, &run->fault)
                     : fail_memory(&run->fault);
    buffer_free(&kept);
    json_decref(briefing);
    return result < 0 ? run_give_up(run) : 0;
}

static int describe_run(accel_run *run, struct buffer *pieces) {
    struct figures figures = {run->recovery.shared, run->checks.shared,
                              saver_legacy_of(&run->saver), run->options.flags, run->dealing};
    buffer_append(&pieces[FIGURES], &figures, sizeof figures);
    buffer_append(&pieces[RATES], run->step.own_rates.data, run->step.own_rates.size);
    journal_pack(&run->journal, &pieces[JOURNAL]);
    struct manifest manifest = run_describe_state(run, KIND_RESCUE);
    manifest.files = json_object();
    int result = manifest_encode(&manifest, &pieces[MANIFEST], &run->fault);
    manifest_free(&manifest);
    return result < 0 ? ACCEL_ERROR_MEMORY : 0;
}

static void clear(struct inheritance *inheritance) {
    for (int piece = 0; piece < PIECES; piece++)
        buffer_free(&inheritance->pieces[piece]);
    buffer_free(&inheritance->opaque);
    manifest_free(&inheritance->manifest);
}

static void adopt(void *run, const struct announced *tensor) {
    run_adopt(run, tensor->name, &tensor->layout);
}

int run_pass_state_on(accel_run *run, const bool *has_state) {
    struct inheritance passing = {0};
    struct inheritance *inheritance =
        run->recovery.lacks_state ? run->recovery.inheritance : &passing;
    clear(inheritance); /* An earlier try may have been cut short. */
    const struct donors donors = {&run->group.collective, &run->registry, has_state, adopt, run,
                                  &inheritance->opaque};
    int donor = donors_find(&donors, UNSHARDED);
    enum phase interrupted = link_enter(&run->link, PHASE_EXCHANGE);
    int result = run->link.members.index == donor ? describe_run(run, inheritance->pieces) : 0;
    for (int piece = 0; result == 0 && piece < PIECES; piece++)
        result = collective_broadcast(&run->group.collective, &inheritance->pieces[piece], donor,
                                      &run->fault);
    if (result == 0)
        result = donors_give_state(&donors, &run->fault);
    link_enter(&run->link, interrupted);
    clear(&passing);
    return result;
}

/* The program's files, or its machine, may have changed since the others started. */
static int check_it_is_the_same_run(accel_run *run, const struct manifest *theirs,
                                    const struct figures *figures) {
    struct buffer changes = {0};
    int result = recipe_compare(&run->recipe, &run->settings, theirs, &changes, &run->fault);
    if (figures->flags != run->options.flags)
        buffer_puts(&changes, changes.size > 0 ? "; its flags" : "its flags");
    if (result == 0 && changes.size > 0)
        result = fail_as(ACCEL_ERROR_MISMATCH, &run->fault, "%s", changes.data);
    if (result < 0)
        fault_set(&run->fault, "rank %d's replacement differs from its peers: %s", run->link.rank,
                  run->fault.text);
    buffer_truncate(&changes, 0);
    environment_compare(theirs->environment, run->environment, &changes);
    if (result == 0 && changes.size > 0)
        link_say(&run->link,
                 "rank %d's replacement differs from its peers, so the result may differ from an "
                 "unbroken run's: %s",
                 run->link.rank, changes.data);
    buffer_free(&changes);
    return result;
}

static int take_place(accel_run *run, struct inheritance *inheritance) {
    const struct manifest *theirs = &inheritance->manifest;
    const struct buffer *rates = &inheritance->pieces[RATES];
    run->cursor = theirs->cursor;
    run->run_id = theirs->run_id;
    run->generation = theirs->attempt;
    run->finished_early = theirs->finished_early;
    run->last_save_ns =
        clock_now_ns() - (int64_t)min_u64(theirs->seconds_unsaved, INT32_MAX) * NS_PER_S;
    run->save_requests_seen = atomic_load(&run->link.board->save_requests);
    run->step.facts.number = run->cursor.step;
    buffer_append(&run->step.own_rates, rates->data, rates->size);
    int result = theirs->hooks_due ? run_reopen_step(run, theirs->hooks_due) : 0;
    if (result < 0)
        return result;
    if (run->link.rank > 0)
        return journal_unpack(&run->journal, &inheritance->pieces[JOURNAL], &run->fault);
    return journal_start(&run->journal, theirs,
                         settings_word(&run->settings, METRICS_TENSORBOARD) == WORD_ON,
                         &run->fault);
}

static int take_on(accel_run *run, struct inheritance *inheritance) {
    struct recovery *recovery = &run->recovery;
    const struct figures *figures = (const struct figures *)inheritance->pieces[FIGURES].data;
    const struct buffer *text = &inheritance->pieces[MANIFEST];
    int result = manifest_decode(&inheritance->manifest, text->data, text->size, &run->fault);
    if (result == 0)
        result = run_resolve_recipe(run, &inheritance->manifest);
    if (result == 0)
        result = run_allocate(run);
    if (result == 0)
        result = check_it_is_the_same_run(run, &inheritance->manifest, figures);
    if (result == 0)
        result = donors_load_opaque(&run->registry, &inheritance->opaque, &run->fault);
    if (result == 0)
        result = take_place(run, inheritance);
    if (result < 0)
        return result;
    saver_inherit(&run->saver, &figures->saver);
    run->dealing = (enum dealing)figures->dealing;
    recovery->shared = figures->shared;
    run->checks.shared = figures->findings;
    recovery->gradients_group = recovery->saver_group = GROUP_OF_ONE;
    recovery->lacks_state = false;
    run_deal(run,
             recovery->shared.join_point == JOIN_IN_STEP ? &recovery->present : &run->link.members);
    return 0;
}

int run_join(accel_run *run) {
    struct inheritance inheritance = {0};
    run->recovery.inheritance = &inheritance;
    run->saver.store.link = &run->link;
    int result = run_choose_owners(run);
    if (result == 0)
        result = run_recall_briefing(run);
    if (result == 0)
        result = run_regroup(run);
    if (result == 0)
        result = take_on(run, &inheritance);
    run->recovery.inheritance = NULL;
    clear(&inheritance);
    if (result < 0)
        return result == ACCEL_ERROR_PEER ? result : run_give_up(run);
    run_mark_state(run);
    signals_catch_stop(false);
    link_report(&run->link, LINK_REJOINED, 0, run->cursor.step, NULL);
    run_offer_recovery(run);
    return 0;
}
