/* In rounds, packs a leaf into buckets from its end, and offers each bucket once it is full. A part
 * is copied as soon as it and all after it are final, so that the program can free it at once. */
#pragma once

#include "runtime/gradients/leaf.h"
#include "runtime/gradients/rounds.h"

struct packer {
    const struct reducer *reducer;
    struct rounds *rounds;
    const struct registry *registry;
    uint64_t bucket;      /* the one being filled */
    float *room;          /* for that one, once it has been claimed */
    uint64_t packed_from; /* in floats */
    size_t unsent;        /* the parts from here on have been packed, and are no longer read */
};

void packer_begin_batch(struct packer *packer);
int packer_send(struct packer *packer, const struct leaf_part *parts, struct fault *fault);
