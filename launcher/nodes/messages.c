#include "launcher/nodes/messages.h"
#include "runtime/store/checksum.h"

#include <string.h>

bool message_take(struct wire_message *message, void *out, size_t size) {
    if (message->size < size)
        return false;
    memcpy(out, message->payload, size);
    message->payload += size;
    message->size -= size;
    return true;
}

void terms_describe(const struct plan *plan, struct buffer *out) {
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

uint32_t arguments_hash(const struct plan *plan) {
    uint64_t hash = 0;
    for (char **word = plan->request->argv + plan->request->program_at + 1; *word; word++)
        hash = XXH3_64bits_withSeed(*word, strlen(*word), hash);
    return (uint32_t)hash;
}
