/* Reading a checkpoint of any format. Each function counts its bytes on the page, which may be
 * NULL. */
#pragma once

#include "runtime/protocol/board.h"
#include "runtime/store/listing.h"
#include "runtime/store/parts.h"
#include "runtime/store/safetensors.h"

struct checkpoint {
    struct path path;
    struct manifest manifest;
    json_t *catalogs[PART_KINDS];
    bool has_pieces; /* every tensor has a checksum of its own */
};

enum { CHECKPOINT_DAMAGED = -1, CHECKPOINT_UNREADABLE = -2 };

/* Reads the manifest and the parts' headers, and checks the parts' sizes. On failure the fault says
 * what is wrong with it, and there is nothing to close. */
int checkpoint_open(struct checkpoint *checkpoint, const char *path, struct fault *fault);
void checkpoint_close(struct checkpoint *checkpoint);

/* Checks every byte of the parts, and `with_texts` of the other files too. */
int checkpoint_verify(const struct checkpoint *checkpoint, bool with_texts,
                      struct status_page *page, struct fault *fault);
/* Opens, checks every byte of every file, and leaves it open only if it is sound. */
int checkpoint_open_verified(struct checkpoint *checkpoint, const char *path,
                             struct status_page *page, struct fault *fault);

/* Checks the tensor as it goes, if that has a checksum, so `place` may be left with wrong bytes. */
int checkpoint_read(const struct checkpoint *checkpoint, const struct stored_tensor *tensor,
                    struct place place, struct status_page *page, struct fault *fault);
