/* A card's condition, and what to make of it. Pure. */
#pragma once

#include "config/base/buffer.h"

struct card_reading {
    uint8_t known, lost;
    uint16_t number, celsius;
    uint16_t throttled; /* NVML's reasons */
    uint32_t used_mib, total_mib;
    uint32_t new_ecc_errors; /* uncorrected; this and the next two, since the attempt began */
    uint16_t card_xid, program_xid; /* the last of each kind, or 0 */
};

void reading_add_xid(struct card_reading *reading, unsigned xid);
bool reading_blames_card(const struct card_reading *reading);
/* Whether `now` shows trouble that `before` did not. */
bool reading_is_worse(const struct card_reading *now, const struct card_reading *before);
/* "GPU 3 (71 C, 70.1 of 80.0 GiB)", then any trouble and whose fault it is. */
void reading_describe(const struct card_reading *reading, struct buffer *out);
