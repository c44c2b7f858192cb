#include "launcher/protocol/joining.h"

#include <string.h>

#include "runtime/store/checksum.h"

static uint32_t hash_arguments(const struct plan *plan) {
    uint64_t hash = 0;
    for (char **word = plan->request->argv + plan->request->program_at + 1; *word; word++)
        hash = XXH3_64bits_withSeed(*word, strlen(*word), hash);
    return (uint32_t)hash;
}

struct join join_describe(const struct plan *plan) {
    struct join join = {.applicant = {.node_rank = plan->placement.node_rank,
                                      .workers = plan->workers,
                                      .most_workers = plan_most_workers(plan),
                                      .leads_machine = plan->placement.local_rank == 0},
                        .arguments = hash_arguments(plan)};
    snprintf(join.applicant.host, HOST_BYTES, "%.*s", HOST_BYTES - 1,
             plan->request->hardware->host);
    memcpy(join.job_id, plan->placement.job_id, sizeof join.job_id);
    return join;
}

void join_list_settings(const struct plan *plan, struct buffer *out) {
    const struct placement *placement = &plan->placement;
    const struct settings *settings = &plan->request->settings;
    buffer_printf(out, "accel " ACCEL_RELEASE "\ncluster.nodes = %d", placement->least_nodes);
    if (placement->most_nodes > placement->least_nodes)
        buffer_printf(out, ":%d", placement->most_nodes);
    buffer_printf(out, "\nlaunch.mode = %s\n", plan->wants_mpi ? "mpi" : "rendezvous");
    for (enum setting_id id = FIRST_SHARED_SETTING; id < SETTING_COUNT; id++)
        buffer_printf(out, "%s = %.200s\n", setting_table[id].name,
                      settings_has(settings, id) ? settings_text(settings, id) : "nothing");
}

uint64_t join_identity(const struct plan *plan) {
    const struct placement *placement = &plan->placement;
    /* A requeued job has the same number and steps as before. Machines may spell the rendezvous
     * host in different ways, but not its port. */
    char *text = format_text("%s %d %d", placement->job_id, placement->rendezvous.port,
                             count_variable("SLURM_RESTART_COUNT", 0));
    uint64_t hash = XXH3_64bits(text, strlen(text));
    free(text);
    return hash;
}
