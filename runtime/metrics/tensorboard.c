/* The few protobuf fields are written by hand, to keep that library out of every worker. */
#include "runtime/metrics/tensorboard.h"

#include <errno.h>
#include <fcntl.h>
#include <jansson.h>
#include <math.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#include "config/base/files.h"

#define FOLDER "tensorboard"

/* A field's number times 8, plus its wire type. */
enum {
    EVENT_TIME = 0x09,
    EVENT_STEP = 0x10,
    EVENT_VERSION = 0x1a,
    EVENT_SUMMARY = 0x2a,
    EVENT_SESSION = 0x3a,
    SUMMARY_VALUE = 0x0a,
    VALUE_TAG = 0x0a,
    VALUE_NUMBER = 0x15
};

static const char *const built_in[] = {"loss", "lr", "grad_norm"};

/* CRC-32C, masked as TFRecord has it. */
static uint32_t checksum(const void *data, size_t size) {
    static _Thread_local uint32_t table[256];
    for (uint32_t byte = table[255] ? 256 : 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++)
            table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0x82F63B78 : 0);
    }
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++)
        crc = crc >> 8 ^ table[(crc ^ ((const uint8_t *)data)[i]) & 0xff];
    return (~crc >> 15 | ~crc << 17) + 0xA282EAD8;
}

static void put_varint(struct buffer *out, uint64_t value) {
    for (; value >= 0x80; value >>= 7)
        buffer_append(out, &(uint8_t){(uint8_t)(value | 0x80)}, 1);
    buffer_append(out, &(uint8_t){(uint8_t)value}, 1);
}

static void add_event(struct tensorboard *board, uint64_t step, unsigned field, const void *content,
                      size_t size) {
    struct buffer *event = &board->event;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    buffer_truncate(event, 0);
    put_varint(event, EVENT_TIME);
    buffer_append(event, &(double){(double)now.tv_sec + (double)now.tv_nsec / 1e9}, sizeof(double));
    const uint64_t numbers[] = {EVENT_STEP, step, field, size};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        put_varint(event, numbers[i]);
    buffer_append(event, content, size);

    uint64_t length = event->size;
    buffer_append(&board->unwritten, &length, sizeof length);
    buffer_append(&board->unwritten, &(uint32_t){checksum(&length, sizeof length)},
                  sizeof(uint32_t));
    buffer_append(&board->unwritten, event->data, length);
    buffer_append(&board->unwritten, &(uint32_t){checksum(event->data, length)}, sizeof(uint32_t));
}

/* Names are short enough for lengths of one byte. */
static void add_value(struct buffer *summary, const char *prefix, const char *name, double value) {
    size_t size = strlen(prefix) + strlen(name);
    if (!isfinite(value) || size > 120)
        return;
    buffer_append(summary,
                  (uint8_t[]){SUMMARY_VALUE, (uint8_t)(size + 7), VALUE_TAG, (uint8_t)size}, 4);
    buffer_puts(summary, prefix);
    buffer_puts(summary, name);
    put_varint(summary, VALUE_NUMBER);
    buffer_append(summary, &(float){(float)value}, sizeof(float));
}

static double number_in(const json_t *value) {
    return json_is_number(value) ? json_number_value(value) : NAN;
}

static void add_step(struct tensorboard *board, uint64_t step, const double *figures,
                     json_t *user) {
    if (board->fd < 0 || step <= board->last_step)
        return;
    board->last_step = step;
    buffer_truncate(&board->summary, 0);
    for (size_t i = 0; i < COUNT_OF(built_in); i++)
        add_value(&board->summary, "", built_in[i], figures[i]);
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (user, name, value) {
        add_value(&board->summary, "user/", name, number_in(value));
    }
    add_event(board, step, EVENT_SUMMARY, board->summary.data, board->summary.size);
}

void tensorboard_add(struct tensorboard *board, uint64_t step, const double loss_rate_norm[3],
                     const char *user, size_t user_size) {
    struct buffer text = {0};
    if (board->fd >= 0 && user_size > 0)
        buffer_printf(&text, "{%.*s}", (int)user_size, user);
    json_t *values = text.data ? json_loads(text.data, JSON_DECODE_INT_AS_REAL, NULL) : NULL;
    add_step(board, step, loss_rate_norm, values);
    json_decref(values);
    buffer_free(&text);
}

void tensorboard_add_late(struct tensorboard *board, uint64_t step, const char *name,
                          double value) {
    buffer_truncate(&board->summary, 0);
    add_value(&board->summary, "user/", name, value);
    add_event(board, step, EVENT_SUMMARY, board->summary.data, board->summary.size);
    tensorboard_flush(board);
}

void tensorboard_add_lines(struct tensorboard *board, const char *lines) {
    for (const char *end = NULL; board->fd >= 0 && (end = strchr(lines, '\n')); lines = end + 1) {
        json_t *line = json_loadb(lines, (size_t)(end - lines), JSON_DECODE_INT_AS_REAL, NULL);
        double figures[COUNT_OF(built_in)];
        for (size_t i = 0; i < COUNT_OF(built_in); i++)
            figures[i] = number_in(json_object_get(line, built_in[i]));
        add_step(board, (uint64_t)json_number_value(json_object_get(line, "step")), figures,
                 json_object_get(line, "user"));
        json_decref(line);
    }
}

int tensorboard_open(struct tensorboard *board, int run_folder_fd, const char *way,
                     uint64_t last_step) {
    static const char version[] = "brain.Event:2", session_start[] = {0x08, 1};
    struct timespec now;
    char name[80];
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(name, sizeof name, FOLDER "/events.out.tfevents.%lld.%09ld", (long long)now.tv_sec,
             now.tv_nsec);
    close_fd(&board->fd);
    buffer_truncate(&board->unwritten, 0);
    if (mkdirat(run_folder_fd, path_join(way, FOLDER).text, 0777) == 0 || errno == EEXIST)
        board->fd = openat(run_folder_fd, path_join(way, name).text,
                           O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (board->fd < 0)
        return -1;
    board->last_step = last_step;
    board->length = 0;
    add_event(board, 0, EVENT_VERSION, version, strlen(version));
    add_event(board, last_step + 1, EVENT_SESSION, session_start, sizeof session_start);
    return 0;
}

bool tensorboard_is_spoilt(const struct tensorboard *board) {
    struct stat status;
    return board->fd >= 0 && fstat(board->fd, &status) == 0 &&
           (status.st_nlink == 0 || (uint64_t)status.st_size != board->length);
}

void tensorboard_flush(struct tensorboard *board) {
    if (board->fd >= 0 &&
        file_write_all(board->fd, board->unwritten.data, board->unwritten.size) < 0)
        close_fd(&board->fd);
    board->length += board->unwritten.size;
    buffer_truncate(&board->unwritten, 0);
}

void tensorboard_close(struct tensorboard *board) {
    close_fd(&board->fd);
    buffer_free(&board->unwritten);
    buffer_free(&board->event);
    buffer_free(&board->summary);
}
