/* What lies in a run folder's checkpoints/. */
#pragma once

#include "config/base/files.h"
#include "runtime/protocol/run_folder.h"
#include "runtime/store/manifest.h"

#define BEING_WRITTEN ".accel-writing"
#define ASIDE_PREFIX "aside-attempt-"

enum entry_state {
    ENTRY_READABLE,
    ENTRY_DAMAGED,
    ENTRY_UNREADABLE,
    ENTRY_TOO_NEW,
    ENTRY_NO_MANIFEST
};

/* Anything named step-N. Only the manifest has been read, and the rest is valid if that
 * could be. */
struct entry {
    char name[32];
    uint64_t step; /* from the name */
    enum entry_state state;
    uint64_t commit, run_id;
    enum checkpoint_kind kind;
    bool hooks_due, is_kept, is_suspect;
    bool renamed;        /* the name is not its step's, so somebody else put it here */
    bool is_passed_over; /* for the listing's owner to set, as is the next */
    bool is_in_doubt;
};

/* The newest commit first, and those with no known commit last. */
struct listing {
    struct entry *entries;
    size_t count;
};

/* A folder that does not exist is empty, but a link to one is an error. Call listing_free even if
 * it fails. */
int listing_read(struct listing *listing, const char *checkpoints, struct fault *fault);
void listing_free(struct listing *listing);

struct step_name {
    char text[32];
};

/* "step-N", the name under which that step's checkpoint is published. */
struct step_name step_name(uint64_t step);

enum { LONGEST_CHECKPOINT_NAME = 63 };

/* Whether a program may give a checkpoint this name, which nothing else in the folder can have. */
bool is_checkpoint_name(const char *name);

/* Reads one checkpoint's manifest. Call manifest_free whatever it returns. */
enum entry_state entry_read_manifest(const char *checkpoint, struct manifest *manifest,
                                     struct fault *fault);

/* Whether an errno from reading tells of the file itself, rather than of the moment or
 * the reader. */
bool error_shows_damage(int error);
