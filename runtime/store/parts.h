/* The files of a checkpoint, besides its manifest. A part is a safetensors file of whole tensors.
 */
#pragma once

#include "config/base/basics.h"

#define INDEX_NAME "model.safetensors.index.json"
#define CONFIG_NAME "config.json"

enum part_kind {
    PART_MODEL,
    PART_STATE,
    PART_WORKERS,
    PART_KINDS,
    PART_TEXT = PART_KINDS, /* the index or the configuration, which a resume does not read */
    PART_UNKNOWN,
};

struct part_name {
    char text[48];
};

/* Numbered from 1, as transformers does. The first part of any other kind has no number. */
struct part_name part_name(enum part_kind kind, unsigned number, unsigned count);
struct part_name part_name_of_shard(int shard);
enum part_kind part_kind_of(const char *name);
