/* The fixed grouping of the norm's sum, which every instruction set and the GPU follow: within a
 * block, element i goes to lane i % LANES; the lanes are added in order, and then the blocks. */
#pragma once

enum { LANES = 16, BLOCK_FLOATS = 1024 };
/* Buffers a whole number of pages apart would compete for the same cache sets. */
enum { STAGGER_FLOATS = 5 * LANES };
