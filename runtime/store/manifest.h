/* manifest.json: all of a checkpoint but its tensors. accel-run(5) describes the format. */
#pragma once

#include <jansson.h>

#include "config/base/buffer.h"
#include "config/base/fault.h"
#include "runtime/math/cursor.h"

#define MANIFEST_NAME "manifest.json"

enum { FORMAT_VERSION = 2, LARGEST_MANIFEST = 512 * 1024 * 1024 };

enum checkpoint_kind { KIND_REGULAR, KIND_STOP, KIND_FINAL, KIND_RESCUE, KIND_NAMED, KIND_COUNT };
extern const char *const checkpoint_kind_names[KIND_COUNT];

enum { CHECKSUM_DIGITS = 16 };

/* What a manifest knows of one file. */
struct file_record {
    uint64_t bytes, checksum;
    /* The checksums of a part's header and then of each tensor, end to end, so that a reader can
     * check what it needs as it loads that. NULL for a part that was written in format 1. */
    const char *pieces;
    size_t piece_count;
};

struct manifest {
    uint64_t run_id;
    uint64_t commit; /* orders the run folder's checkpoints */
    enum checkpoint_kind kind;
    uint64_t workers;
    uint64_t attempt;
    bool finished_early; /* at the program's request */
    bool is_kept;        /* for good, by checkpoint.keep_every */
    bool supersedes;     /* an earlier checkpoint of its step; not part of the file */
    struct cursor cursor;
    uint64_t samples;
    json_t *settings;    /* name -> resolved value, as text */
    json_t *environment; /* what -> identity, as text */
    json_t *chosen;      /* name -> text: the user's own values that a resume keeps; may be NULL */
    json_t *hooks_due;   /* the step, if its hooks had not ended and so it has no line; or NULL */
    json_t *forked_from; /* what `accel-ctl fork` notes in a run's first checkpoint; or NULL */
    json_t *suspicion;   /* why the state may be wrong, as text; or NULL */
    bool is_audited;
    uint64_t last_audit;      /* if so, up to which step the workers are known to have been right */
    uint64_t seconds_unsaved; /* of training since the last checkpoint that was no rescue */
    /* metrics.jsonl as of this step is its first `metrics_length` bytes, then `metrics_lines`. */
    uint64_t metrics_length;
    struct buffer metrics_lines;
    json_t *files; /* name -> record */
};

/* The last step that has its line in the metrics. */
static inline uint64_t manifest_last_line(const struct manifest *manifest) {
    return manifest->cursor.step - (manifest->hooks_due != NULL);
}

enum { MANIFEST_DAMAGED = -1, MANIFEST_TOO_NEW = -2 };

int manifest_encode(const struct manifest *manifest, struct buffer *text, struct fault *fault);
/* Call manifest_free even if it fails. */
int manifest_decode(struct manifest *manifest, const char *text, size_t size, struct fault *fault);
void manifest_free(struct manifest *manifest);

/* NULL if memory runs out. */
json_t *file_record_pack(struct file_record record);
/* False if it is malformed. The record refers to `packed`. */
bool file_record_unpack(const json_t *packed, struct file_record *record);
/* False if the record has no such piece. The header is piece 0. */
bool file_record_piece(const struct file_record *record, size_t piece, uint64_t *checksum);
/* The bytes of all these files together. */
uint64_t files_bytes(json_t *files);

/* Appends the first line, which holds the checksum of all the rest, and then `rest`. */
void manifest_seal(const char *rest, size_t size, struct buffer *text);
