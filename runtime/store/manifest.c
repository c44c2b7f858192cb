#include "runtime/store/manifest.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runtime/store/checksum.h"
#include "runtime/store/parts.h"

const char *const checkpoint_kind_names[KIND_COUNT] = {"regular", "stop", "final", "rescue",
                                                       "named"};

static const struct {
    const char *name;
    size_t offset;
} cursor_counts[] = {
    {"step", offsetof(struct cursor, step)},
    {"epoch", offsetof(struct cursor, epoch)},
    {"position", offsetof(struct cursor, position)},
    {"updates", offsetof(struct cursor, updates)},
    {"samples_applied", offsetof(struct cursor, samples_applied)},
    {"steady_updates", offsetof(struct cursor, steady_updates)},
    {"overflows", offsetof(struct cursor, overflows)},
};

struct seal {
    char text[40];
};

static struct seal seal_for(const char *rest, size_t size) {
    struct seal seal;
    snprintf(seal.text, sizeof seal.text, "{\"checksum\": \"%016" PRIx64 "\",\n",
             (uint64_t)XXH3_64bits(rest, size));
    return seal;
}

void manifest_seal(const char *rest, size_t size, struct buffer *text) {
    buffer_puts(text, seal_for(rest, size).text);
    buffer_append(text, rest, size);
}

/* As text, since JSON's integers stop short of 64 bits. */
static json_t *hex(uint64_t value) {
    return json_sprintf("%016" PRIx64, value);
}

static json_t *count(uint64_t value) {
    return json_integer((json_int_t)value);
}

/* Takes both over; NULL if either is NULL or memory runs out. */
static json_t *with(json_t *object, const char *key, json_t *value) {
    if (json_object_set_new(object, key, value) == 0)
        return object;
    json_decref(object);
    return NULL;
}

static json_t *to_json(const struct manifest *manifest) {
    json_t *cursor = json_object();
    for (size_t i = 0; i < COUNT_OF(cursor_counts); i++) {
        const char *field = (const char *)&manifest->cursor + cursor_counts[i].offset;
        cursor = with(cursor, cursor_counts[i].name, count(*(const uint64_t *)field));
    }

    json_t *root = json_pack("{si ss}", "format", FORMAT_VERSION, "written_by", ACCEL_RELEASE);
    root = with(root, "run", hex(manifest->run_id));
    root = with(root, "commit", count(manifest->commit));
    root = with(root, "kind", json_string(checkpoint_kind_names[manifest->kind]));
    root = with(root, "workers", count(manifest->workers));
    root = with(root, "attempt", count(manifest->attempt));
    root = with(root, "finished_early", json_boolean(manifest->finished_early));
    root = with(root, "cursor", with(cursor, "loss_scale", json_real(manifest->cursor.loss_scale)));
    root = with(root, "samples",
                manifest->samples == ACCEL_STREAM ? json_null() : count(manifest->samples));
    root = with(root, "settings", json_incref(manifest->settings));
    root = with(root, "environment", json_incref(manifest->environment));
    root = with(root, "chosen", manifest->chosen ? json_incref(manifest->chosen) : json_object());
    root = with(root, "seconds_unsaved", count(manifest->seconds_unsaved));
    if (manifest->is_kept)
        root = with(root, "kept", json_true());
    if (manifest->hooks_due)
        root = with(root, "hooks_due", json_incref(manifest->hooks_due));
    if (manifest->forked_from)
        root = with(root, "forked_from", json_incref(manifest->forked_from));
    if (manifest->is_audited)
        root = with(root, "audited", count(manifest->last_audit));
    if (manifest->suspicion)
        root = with(root, "suspect", json_incref(manifest->suspicion));
    root = with(root, "files", manifest->files ? json_incref(manifest->files) : json_object());
    return with(root, "metrics",
                json_pack("{so ss}", "length", count(manifest->metrics_length), "lines",
                          buffer_text(&manifest->metrics_lines)));
}

int manifest_encode(const struct manifest *manifest, struct buffer *text, struct fault *fault) {
    json_t *root = manifest->metrics_lines.failed ? NULL : to_json(manifest);
    char *body = root ? json_dumps(root, JSON_INDENT(2)) : NULL;
    json_decref(root);
    if (body) {
        /* The seal takes the place of the opening "{\n". */
        size_t size = strlen(body);
        body[size] = '\n';
        manifest_seal(body + 2, size - 1, text);
    }
    bool whole = body && !text->failed;
    free(body);
    return whole ? 0 : fail(fault, "out of memory");
}

static bool get_count(const json_t *object, const char *key, uint64_t *value) {
    const json_t *field = json_object_get(object, key);
    *value = (uint64_t)json_integer_value(field);
    return json_is_integer(field) && json_integer_value(field) >= 0;
}

static bool is_hex(const char *text) {
    return text && text[strspn(text, "0123456789abcdef")] == '\0';
}

static bool get_hex(const json_t *object, const char *key, uint64_t *value) {
    const char *text = json_string_value(json_object_get(object, key));
    if (!is_hex(text) || strlen(text) != CHECKSUM_DIGITS)
        return false;
    *value = strtoull(text, NULL, 16);
    return true;
}

json_t *file_record_pack(struct file_record record) {
    return json_pack("{so so ss*}", "bytes", count(record.bytes), "checksum", hex(record.checksum),
                     "pieces", record.pieces);
}

bool file_record_unpack(const json_t *packed, struct file_record *record) {
    const json_t *pieces = json_object_get(packed, "pieces");
    *record = (struct file_record){.pieces = json_string_value(pieces),
                                   .piece_count = json_string_length(pieces) / CHECKSUM_DIGITS};
    return get_count(packed, "bytes", &record->bytes) &&
           get_hex(packed, "checksum", &record->checksum) &&
           (!pieces || (is_hex(record->pieces) && strlen(record->pieces) % CHECKSUM_DIGITS == 0));
}

bool file_record_piece(const struct file_record *record, size_t piece, uint64_t *checksum) {
    char digits[CHECKSUM_DIGITS + 1] = "";
    if (piece >= record->piece_count)
        return false;
    memcpy(digits, record->pieces + piece * CHECKSUM_DIGITS, CHECKSUM_DIGITS);
    *checksum = strtoull(digits, NULL, 16);
    return true;
}

uint64_t files_bytes(json_t *files) {
    uint64_t bytes = 0;
    const char *name = NULL;
    json_t *packed = NULL;
    json_object_foreach (files, name, packed) {
        bytes += (uint64_t)json_integer_value(json_object_get(packed, "bytes"));
    }
    return bytes;
}

static bool get_texts(const json_t *object, const char *key, json_t **texts) {
    *texts = json_incref(json_object_get(object, key));
    const char *name = NULL;
    json_t *value = NULL;
    json_object_foreach (*texts, name, value) {
        if (!json_is_string(value))
            return false;
    }
    return json_is_object(*texts);
}

static bool get_cursor(const json_t *object, struct manifest *manifest) {
    struct cursor *cursor = &manifest->cursor;
    for (size_t i = 0; i < COUNT_OF(cursor_counts); i++)
        if (!get_count(object, cursor_counts[i].name,
                       (uint64_t *)((char *)cursor + cursor_counts[i].offset)))
            return false;
    cursor->loss_scale = json_number_value(json_object_get(object, "loss_scale"));
    return cursor->loss_scale > 0 && cursor->position < manifest->samples;
}

static bool get_files(json_t *files, struct manifest *manifest) {
    manifest->files = json_incref(files);
    const char *name = NULL;
    json_t *packed = NULL;
    json_object_foreach (files, name, packed) {
        if (part_kind_of(name) == PART_UNKNOWN ||
            !file_record_unpack(packed, &(struct file_record){0}))
            return false;
    }
    return json_is_object(files);
}

static bool get_kind(const json_t *root, enum checkpoint_kind *kind) {
    const char *name = json_string_value(json_object_get(root, "kind"));
    for (*kind = 0; name && *kind < KIND_COUNT; ++*kind)
        if (strcmp(name, checkpoint_kind_names[*kind]) == 0)
            return true;
    return false;
}

static bool from_json(const json_t *root, struct manifest *manifest) {
    const json_t *metrics = json_object_get(root, "metrics");
    const json_t *lines = json_object_get(metrics, "lines");
    buffer_append(&manifest->metrics_lines, json_string_value(lines), json_string_length(lines));
    manifest->finished_early = json_is_true(json_object_get(root, "finished_early"));
    manifest->is_kept = json_is_true(json_object_get(root, "kept"));
    manifest->samples = ACCEL_STREAM;
    manifest->hooks_due = json_incref(json_object_get(root, "hooks_due"));
    manifest->forked_from = json_incref(json_object_get(root, "forked_from"));
    manifest->is_audited = get_count(root, "audited", &manifest->last_audit);
    manifest->suspicion = json_incref(json_object_get(root, "suspect"));
    return (!manifest->suspicion || json_is_string(manifest->suspicion)) &&
           (json_is_null(json_object_get(root, "samples")) ||
            get_count(root, "samples", &manifest->samples)) &&
           get_hex(root, "run", &manifest->run_id) &&
           get_count(root, "commit", &manifest->commit) && get_kind(root, &manifest->kind) &&
           get_count(root, "workers", &manifest->workers) &&
           get_count(root, "attempt", &manifest->attempt) &&
           get_cursor(json_object_get(root, "cursor"), manifest) &&
           (!manifest->hooks_due || manifest->cursor.step > 0) &&
           get_texts(root, "settings", &manifest->settings) &&
           get_texts(root, "environment", &manifest->environment) &&
           (!json_object_get(root, "chosen") || get_texts(root, "chosen", &manifest->chosen)) &&
           (!json_object_get(root, "seconds_unsaved") ||
            get_count(root, "seconds_unsaved", &manifest->seconds_unsaved)) &&
           get_files(json_object_get(root, "files"), manifest) &&
           get_count(metrics, "length", &manifest->metrics_length) && json_is_string(lines) &&
           !manifest->metrics_lines.failed;
}

int manifest_decode(struct manifest *manifest, const char *text, size_t size, struct fault *fault) {
    *manifest = (struct manifest){0};
    size_t sealed = strlen(seal_for("", 0).text);
    if (size < sealed || memcmp(text, seal_for(text + sealed, size - sealed).text, sealed) != 0)
        return fail(fault, MANIFEST_NAME " does not match its checksum");
    json_t *root = json_loadb(text, size, JSON_REJECT_DUPLICATES, NULL);
    uint64_t format = 0;
    int result = 0;
    if (get_count(root, "format", &format) && format > FORMAT_VERSION) {
        fault_set(fault, "it has format %" PRIu64 ", and accel " ACCEL_RELEASE " reads up to %d",
                  format, FORMAT_VERSION);
        result = MANIFEST_TOO_NEW;
    } else if (format < 1 || format > FORMAT_VERSION || !from_json(root, manifest)) {
        result = fail(fault, MANIFEST_NAME " is malformed");
    }
    json_decref(root);
    return result;
}

void manifest_free(struct manifest *manifest) {
    json_decref(manifest->settings);
    json_decref(manifest->environment);
    json_decref(manifest->chosen);
    json_decref(manifest->hooks_due);
    json_decref(manifest->files);
    json_decref(manifest->forked_from);
    json_decref(manifest->suspicion);
    buffer_free(&manifest->metrics_lines);
    *manifest = (struct manifest){0};
}
