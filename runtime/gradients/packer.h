/* In rounds, packs a leaf into buckets and offers them, each as soon as all its parts are final. */
#pragma once

#include "runtime/gradients/leaf.h"
#include "runtime/gradients/rounds.h"

struct packer {
    const struct reducer *reducer;
    struct rounds *rounds;
    const struct registry *registry;
    uint64_t next_bucket;
    size_t unfinished; /* the parts from here on are final */
    size_t unsent; /* the parts from here on have been packed, and their values are not needed */
};

void packer_begin_batch(struct packer *packer);
/* Offers the buckets that have become whole. */
int packer_send(struct packer *packer, const struct leaf_part *parts, struct fault *fault);
