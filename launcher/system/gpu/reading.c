#include "launcher/system/gpu/reading.h"

#include "launcher/system/gpu/nvml.h"

void reading_add_xid(struct card_reading *reading, unsigned xid) {
    bool programs = xid == 13 || xid == 31 || xid == 43 || xid == 45 || xid == 68 || xid == 109;
    *(programs ? &reading->program_xid : &reading->card_xid) = (uint16_t)xid;
}

bool reading_blames_card(const struct card_reading *reading) {
    return reading->lost || reading->card_xid || reading->new_ecc_errors;
}

bool reading_is_worse(const struct card_reading *now, const struct card_reading *before) {
    return now->lost > before->lost || (now->card_xid && now->card_xid != before->card_xid) ||
           now->new_ecc_errors > before->new_ecc_errors || (now->throttled && !before->throttled);
}

void reading_describe(const struct card_reading *reading, struct buffer *out) {
    buffer_printf(out, "GPU %u", reading->number);
    if (reading->lost)
        buffer_puts(out, " has fallen off the bus");
    else
        buffer_printf(out, " (%u C, %.1f of %.1f GiB)", reading->celsius,
                      reading->used_mib / 1024.0, reading->total_mib / 1024.0);
    if (reading->throttled)
        buffer_printf(out, ", slowed down by %s",
                      reading->throttled & THROTTLED_BY_HEAT ? "heat"
                                                             : "its power supply or hardware");
    if (reading->new_ecc_errors)
        buffer_printf(out, ", %u uncorrected ECC error%s", reading->new_ecc_errors,
                      plural(reading->new_ecc_errors));
    if (reading->card_xid || reading->program_xid)
        buffer_printf(out, ", Xid %u",
                      reading->card_xid ? reading->card_xid : reading->program_xid);
    if (reading_blames_card(reading))
        buffer_puts(out, ": the card or its driver is at fault, not the program");
    else if (reading->program_xid)
        buffer_puts(out, ": that is the program's fault, not the card's");
}
