#include "runtime/metrics/journal.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/clock.h"
#include "config/base/thread.h"
#include "runtime/metrics/logbook.h"
#include "runtime/protocol/result.h"
#include "runtime/store/fenced.h"
#include "runtime/store/metrics_lines.h"
#include "runtime/store/term.h"

#define LINE_START METRICS_STEP_KEY "%" PRIu64 ","
#define WRITE_EVERY_NS (250 * NS_PER_MS)
#define SYNC_EVERY_NS NS_PER_S

/* Past the first, training waits for the thread. Only a file that cannot be written gets to the
 * second, after a million steps. */
enum { WAIT_AT_BYTES = 4 * 1024 * 1024, GIVE_UP_AT_BYTES = 64 * 1024 * 1024 };

/* Followed by the user's members, padded to 8 bytes. */
struct record {
    uint64_t step, epoch, samples;
    double loss, learning_rate, gradient_norm;
    uint32_t skipped, user_size;
};

static size_t record_size(const struct record *record) {
    return sizeof *record + round_up(record->user_size, 8);
}

static const struct record *record_at(const struct buffer *records, size_t offset) {
    return (const struct record *)(records->data + offset);
}

static size_t offset_after(const struct buffer *records, uint64_t step) {
    size_t offset = 0;
    while (offset < records->size && record_at(records, offset)->step <= step)
        offset += record_size(record_at(records, offset));
    return offset;
}

/* Returns the last step among them, or 0. */
static uint64_t format_records(const struct buffer *records, struct buffer *out) {
    uint64_t last = 0;
    for (size_t offset = 0; offset < records->size;) {
        const struct record *record = record_at(records, offset);
        buffer_printf(out, LINE_START "\"epoch\":%" PRIu64 ",\"samples\":%" PRIu64 ",\"loss\":",
                      record->step, record->epoch, record->samples);
        append_json_number(out, record->loss);
        buffer_puts(out, ",\"lr\":");
        append_json_number(out, record->learning_rate);
        buffer_puts(out, ",\"grad_norm\":");
        append_json_number(out, record->gradient_norm);
        buffer_puts(out, record->skipped ? ",\"skipped\":true" : ",\"skipped\":false");
        buffer_puts(out, ",\"user\":{");
        buffer_append(out, record + 1, record->user_size);
        buffer_puts(out, "}}\n");
        last = record->step;
        offset += record_size(record);
    }
    out->failed |= records->failed;
    return last;
}

static void advance_durable(struct journal *journal, struct journal_mark durable) {
    buffer_drop_front(&journal->pending, offset_after(&journal->pending, durable.step));
    journal->durable = durable;
}

/* Appending, so that a file which somebody has cut short gets no hole. The next term replaces the
 * file only after it has ended this one. So if this term lasts beyond the opening, the file that
 * was opened is not a successor's. */
static int open_file(const struct journal *journal) {
    int fd = openat(journal->link->folder.fd, METRICS_FILE, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC,
                    0666);
    if (fd >= 0 && term_check(journal->link) < 0)
        close_fd(&fd);
    return fd;
}

static int cut_tail(struct journal *journal) {
    struct stat status;
    off_t length = (off_t)journal->written.length;
    if (journal->has_tail && (fstat(journal->fd, &status) < 0 ||
                              (status.st_size > length && ftruncate(journal->fd, length) < 0)))
        return -1;
    journal->has_tail = false;
    return 0;
}

/* On failure the file is cut back, so that it never ends in half a line. */
static int append_lines(struct journal *journal, const struct buffer *lines, uint64_t last_step) {
    errno = ENOMEM;
    if (!lines->failed && file_write_all(journal->fd, lines->data, lines->size) == 0) {
        journal->written.step = max_u64(journal->written.step, last_step);
        journal->written.length += lines->size;
        return 0;
    }
    int cause = errno;
    journal->has_tail = true;
    if (cut_tail(journal) == 0)
        errno = cause;
    return -1;
}

/* Takes the file as it is now. Of the steps that it lacks, those after `durable` are still pending,
 * and so are written again. */
static int adopt_file(struct journal *journal, struct journal_mark *durable, const char *fate) {
    int fd = open_file(journal);
    off_t size = fd < 0 ? -1 : lseek(fd, 0, SEEK_END);
    char last = '\n';
    if (size < 0 || (size > 0 && file_read_at(fd, &last, 1, (uint64_t)size - 1) < 0) ||
        (last != '\n' && file_write_all(fd, "\n", 1) < 0) || fdatasync(fd) < 0) {
        close_fd(&fd);
        return -1;
    }
    uint64_t length = (uint64_t)size + (last != '\n'), found = metrics_last_step(fd, length);
    uint64_t step = min_u64(max_u64(found, durable->step), journal->written.step);
    link_say(journal->link,
             METRICS_FILE " has been %s by another program, and may lack earlier lines; it goes on "
                          "after step %" PRIu64,
             fate, step);
    close_fd(&journal->fd);
    journal->fd = fd;
    journal->has_tail = false;
    journal->written = *durable = (struct journal_mark){step, length};
    return 0;
}

/* Makes sure that the next line goes to the end of the file that has the name now. */
static int prepare_file(struct journal *journal, struct journal_mark *durable) {
    struct stat status;
    if (run_folder_has_lost(&journal->link->folder, METRICS_FILE, journal->fd))
        return adopt_file(journal, durable, "removed or replaced");
    if (cut_tail(journal) < 0 || fstat(journal->fd, &status) < 0)
        return -1;
    return (uint64_t)status.st_size == journal->written.length
               ? 0
               : adopt_file(journal, durable, "changed");
}

/* By way of the descriptor, so that a folder which has moved or gone is never made anew. A new file
 * would withdraw a successor's steps, so in a term its path also leads through the term's folder.
 */
static void open_tensorboard(struct journal *journal, uint64_t last_step) {
    const struct link *link = journal->link;
    struct path way = path_join(term_workspace(link, ".").text, link->term > 0 ? ".." : ".");
    if (tensorboard_open(&journal->tensorboard, link->folder.fd, way.text, last_step) < 0)
        link_say(journal->link, "cannot write TensorBoard's files: %s; training goes on",
                 strerror(errno));
}

static void show_records(struct journal *journal, const struct buffer *records) {
    struct tensorboard *board = &journal->tensorboard;
    if (records->size > 0 && tensorboard_is_spoilt(board)) {
        link_say(journal->link,
                 "TensorBoard's file has been removed or changed by another "
                 "program; the steps after %" PRIu64 " go to a new one",
                 board->last_step);
        open_tensorboard(journal, board->last_step);
    }
    for (size_t offset = 0; offset < records->size;) {
        const struct record *record = record_at(records, offset);
        tensorboard_add(board, record->step,
                        (double[]){record->loss, record->learning_rate, record->gradient_norm},
                        (const char *)(record + 1), record->user_size);
        offset += record_size(record);
    }
    tensorboard_flush(board);
}

/* An editor that saves, or a removal of the whole folder, gets one round to finish undisturbed. */
static bool gives_way(struct journal *journal) {
    journal->gave_way = !journal->gave_way &&
                        run_folder_has_lost(&journal->link->folder, METRICS_FILE, journal->fd);
    return journal->gave_way;
}

static void report_failure(const struct journal *journal, int cause) {
    struct fault fault;
    if (term_has_ended(journal->link, &fault))
        link_say(journal->link, "cannot write " METRICS_FILE ": %s", fault.text);
    else
        link_say(journal->link,
                 "cannot write %s/" METRICS_FILE ": %s; its lines are kept until it can",
                 journal->link->folder.path.text, strerror(cause));
}

/* Called and returns with the lock held, but does its slow work without it. */
static void write_pending(struct journal *journal) {
    uint64_t asked = journal->flushes_asked;
    bool is_awaited = asked > journal->flushes_done || journal->stopping;
    bool sync = is_awaited || clock_now_ns() - journal->synced_at_ns >= SYNC_EVERY_NS;
    struct journal_mark durable = journal->durable;
    struct buffer records = {0}, lines = {0};
    buffer_append(&records, buffer_text(&journal->pending), journal->pending.size);
    pthread_mutex_unlock(&journal->lock);

    if (!is_awaited && gives_way(journal)) {
        buffer_free(&records);
        pthread_mutex_lock(&journal->lock);
        return;
    }
    int result = prepare_file(journal, &durable);
    buffer_drop_front(&records, offset_after(&records, journal->written.step));
    uint64_t last_step = format_records(&records, &lines);
    if (result == 0 && last_step > 0)
        result = append_lines(journal, &lines, last_step);
    if (result == 0 && sync && journal->written.step > durable.step) {
        result = fdatasync(journal->fd);
        journal->synced_at_ns = clock_now_ns();
        /* After a failed sync the kernel may have dropped the pages, so they are written again. */
        journal->has_tail = result < 0;
        if (result < 0)
            journal->written = durable;
        durable = journal->written;
    }
    int cause = errno;
    if (result == 0 || term_check(journal->link) == 0)
        show_records(journal, &records);
    /* Only this thread sets `failing`, and training must not wait for the look at the term. */
    if (result < 0 && !journal->failing)
        report_failure(journal, cause);
    buffer_free(&records);
    buffer_free(&lines);

    pthread_mutex_lock(&journal->lock);
    journal->failing = result < 0;
    advance_durable(journal, durable);
    journal->flushes_done = asked;
    pthread_cond_broadcast(&journal->changed);
}

static void *keep_writing(void *argument) {
    struct journal *journal = argument;
    pthread_mutex_lock(&journal->lock);
    for (bool last = false; !last;) {
        struct timespec deadline = timespec_from_ns(clock_now_ns() + WRITE_EVERY_NS);
        if (!journal->stopping && journal->flushes_done == journal->flushes_asked)
            pthread_cond_timedwait(&journal->changed, &journal->lock, &deadline);
        last = journal->stopping;
        write_pending(journal);
    }
    pthread_mutex_unlock(&journal->lock);
    return NULL;
}

void journal_init(struct journal *journal, const struct link *link) {
    *journal = (struct journal){.link = link, .fd = -1, .tensorboard.fd = -1};
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&journal->changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    pthread_mutex_init(&journal->lock, NULL);
}

/* Leaves the file as it was at the checkpoint. One that is not this run's is kept aside. */
static int rewind_file(struct journal *journal, const char *folder,
                       const struct manifest *resumed) {
    const struct link *link = journal->link;
    struct path path = path_join(folder, METRICS_FILE);
    uint64_t length = resumed ? resumed->metrics_length : 0;
    struct stat status;
    journal->fd = open_file(journal);
    if (journal->fd < 0 || fstat(journal->fd, &status) < 0)
        return -1;
    bool lost = resumed && !metrics_reach(journal->fd, resumed);
    if (lost) {
        link_say(link, "%s lacks lines that the checkpoint expects, so it begins anew", path.text);
        length = 0;
    }
    /* A script that resumes by itself does not repeat the steps of its earlier attempts. */
    bool keeps_state = page_get(link->page->service) == SERVICE_FULL;
    bool repeats_steps = link->attempt > 0 && keeps_state;
    if (status.st_size > 0 && !resumed && keeps_state)
        link_say(
            link,
            "%s has the metrics of earlier steps, but no checkpoint was found there, so the run "
            "begins again at step 1",
            folder);
    if (status.st_size > 0 && (lost || (!resumed && !repeats_steps))) {
        struct path moved;
        close_fd(&journal->fd);
        if (fenced_move_aside(term_workspace(link, folder).text, path.text, "old", &moved) < 0)
            return -1;
        link_say(link, "the earlier " METRICS_FILE " is kept as %s", path_last_part(moved.text));
        journal->fd = open_file(journal);
    }
    journal->written = (struct journal_mark){resumed ? manifest_last_line(resumed) : 0, length};
    if (journal->fd < 0 || ftruncate(journal->fd, (off_t)length) < 0)
        return -1;
    if (!resumed)
        return folder_sync(folder);
    if (resumed->metrics_lines.size == 0)
        return 0;
    return append_lines(journal, &resumed->metrics_lines, 0) < 0 ? -1 : fdatasync(journal->fd);
}

int journal_start(struct journal *journal, const struct manifest *resumed, bool for_tensorboard,
                  struct fault *fault) {
    struct path folder;
    if (run_folder_locate(&journal->link->folder, &folder, fault) < 0)
        return ACCEL_ERROR_SYSTEM;
    if (rewind_file(journal, folder.text, resumed) < 0)
        return fail_as(ACCEL_ERROR_SYSTEM, fault, "cannot write %s/" METRICS_FILE ": %s",
                       folder.text, strerror(errno));
    if (for_tensorboard)
        open_tensorboard(journal, resumed ? metrics_expected_step(resumed) : 0);
    if (resumed)
        tensorboard_add_lines(&journal->tensorboard, buffer_text(&resumed->metrics_lines));
    journal->durable = journal->written;
    journal->synced_at_ns = clock_now_ns();
    int error = thread_start(&journal->thread, keep_writing, journal);
    if (error)
        return fail_as(ACCEL_ERROR_SYSTEM, fault, "cannot start a thread: %s", strerror(error));
    journal->running = true;
    return 0;
}

void journal_stop(struct journal *journal) {
    if (!journal->running)
        return;
    pthread_mutex_lock(&journal->lock);
    journal->stopping = true;
    pthread_cond_broadcast(&journal->changed);
    pthread_mutex_unlock(&journal->lock);
    pthread_join(journal->thread, NULL);
    journal->running = false;
}

void journal_free(struct journal *journal) {
    journal_stop(journal);
    close_fd(&journal->fd);
    buffer_free(&journal->pending);
    tensorboard_close(&journal->tensorboard);
    pthread_cond_destroy(&journal->changed);
    pthread_mutex_destroy(&journal->lock);
}

/* Returns once what has been recorded is on disk, or could not be written. */
static void flush(struct journal *journal) {
    pthread_mutex_lock(&journal->lock);
    uint64_t ticket = ++journal->flushes_asked;
    pthread_cond_broadcast(&journal->changed);
    while (journal->running && journal->flushes_done < ticket)
        pthread_cond_wait(&journal->changed, &journal->lock);
    pthread_mutex_unlock(&journal->lock);
}

int journal_record(struct journal *journal, const accel_step *step, const struct buffer *user,
                   struct fault *fault) {
    struct record record = {.step = step->number,
                            .epoch = step->epoch,
                            .samples = step->samples,
                            .loss = step->loss,
                            .learning_rate = step->learning_rate,
                            .gradient_norm = step->gradient_norm,
                            .skipped = step->skipped,
                            .user_size = (uint32_t)user->size};
    pthread_mutex_lock(&journal->lock);
    char *room = user->failed ? NULL : buffer_extend(&journal->pending, record_size(&record));
    if (room) {
        memcpy(room, &record, sizeof record);
        memcpy(room + sizeof record, buffer_text(user), user->size);
    }
    size_t backlog = journal->pending.size;
    bool failing = journal->failing;
    pthread_mutex_unlock(&journal->lock);

    if (!room)
        return fail_memory(fault);
    if (journal->running && backlog > GIVE_UP_AT_BYTES)
        return fail_as(ACCEL_ERROR_SYSTEM, fault,
                       "%d MiB of lines wait for " METRICS_FILE ", which cannot be written",
                       GIVE_UP_AT_BYTES >> 20);
    if (journal->running && backlog > WAIT_AT_BYTES && !failing)
        flush(journal);
    return 0;
}

void journal_close_with(struct journal *journal, uint64_t step, const struct buffer *user) {
    struct buffer line = {0};
    buffer_printf(&line, LINE_START "\"after_loop\":true,\"user\":{%s}}\n", step,
                  buffer_text(user));
    line.failed |= user->failed;
    /* The mark stays before this line, so that the next call replaces it. */
    struct journal_mark steps = journal->written;
    if (prepare_file(journal, &steps) < 0 || append_lines(journal, &line, 0) < 0)
        link_say(journal->link, "cannot write %s/" METRICS_FILE ": %s",
                 journal->link->folder.path.text, strerror(errno));
    journal->written = steps;
    journal->has_tail = true;
    buffer_free(&line);
}

struct journal_mark journal_durable(struct journal *journal) {
    pthread_mutex_lock(&journal->lock);
    struct journal_mark durable = journal->durable;
    pthread_mutex_unlock(&journal->lock);
    return durable;
}

void journal_learn(struct journal *journal, struct journal_mark durable) {
    if (journal->link->rank > 0)
        advance_durable(journal, durable);
}

void journal_fill_manifest(struct journal *journal, struct manifest *manifest) {
    pthread_mutex_lock(&journal->lock);
    manifest->metrics_length = journal->durable.length;
    format_records(&journal->pending, &manifest->metrics_lines);
    pthread_mutex_unlock(&journal->lock);
}

void journal_pack(struct journal *journal, struct buffer *out) {
    pthread_mutex_lock(&journal->lock);
    buffer_append(out, &journal->durable, sizeof journal->durable);
    buffer_append(out, journal->pending.data, journal->pending.size);
    pthread_mutex_unlock(&journal->lock);
}

int journal_unpack(struct journal *journal, const struct buffer *packed, struct fault *fault) {
    memcpy(&journal->durable, packed->data, sizeof journal->durable);
    buffer_append(&journal->pending, packed->data + sizeof journal->durable,
                  packed->size - sizeof journal->durable);
    return journal->pending.failed ? fail_memory(fault) : 0;
}
