/* metrics.jsonl, as if the run had never been interrupted.
 *
 * Every rank keeps the finished steps that are not yet known to be on disk, so that whichever
 * writes a checkpoint can put them in it. On rank 0 a thread formats, appends and syncs them;
 * training only copies a record. Resuming cuts the file back to the checkpoint's length and adds
 * its lines. If somebody removes, replaces or cuts the file meanwhile, the thread says so and goes
 * on at the end of whatever has that name.
 *
 * Each term begins by putting a copy in the file's place (see fence.h), so what an earlier term has
 * open no longer counts. */
#pragma once

#include <pthread.h>

#include "runtime/metrics/tensorboard.h"
#include "runtime/protocol/link.h"
#include "runtime/store/manifest.h"

/* The file's first `length` bytes are the lines up to `step`. */
struct journal_mark {
    uint64_t step, length;
};

struct journal {
    const struct link *link;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct buffer pending; /* the steps after `durable` */
    struct journal_mark durable;
    uint64_t flushes_asked, flushes_done;
    bool failing, stopping;

    /* Rank 0's, and its thread's while that runs: */
    int fd;
    struct journal_mark written;
    bool has_tail; /* bytes of ours that are to be replaced may follow `written` */
    bool gave_way; /* in the last round, since the file had gone */
    struct tensorboard tensorboard;
    int64_t synced_at_ns;
    pthread_t thread;
    bool running;
};

void journal_init(struct journal *journal, const struct link *link);
/* Rank 0 only. `resumed` is NULL for a fresh start. */
int journal_start(struct journal *journal, const struct manifest *resumed, bool for_tensorboard,
                  struct fault *fault);
/* Writes what is pending and ends the thread. */
void journal_stop(struct journal *journal);
void journal_free(struct journal *journal);

/* `user` holds the program's own values, as JSON members. */
int journal_record(struct journal *journal, const accel_step *step, const struct buffer *user,
                   struct fault *fault);
/* On rank 0, after journal_stop: ends the file with a line for values that belong to no step. No
 * checkpoint counts that line, so a resume takes it away again. */
void journal_close_with(struct journal *journal, uint64_t step, const struct buffer *user);

struct journal_mark journal_durable(struct journal *journal);
/* How the other ranks hear of rank 0's progress. */
void journal_learn(struct journal *journal, struct journal_mark durable);
void journal_fill_manifest(struct journal *journal, struct manifest *manifest);
/* How a replacement that is not rank 0 learns what a peer keeps. */
void journal_pack(struct journal *journal, struct buffer *out);
int journal_unpack(struct journal *journal, const struct buffer *packed, struct fault *fault);
