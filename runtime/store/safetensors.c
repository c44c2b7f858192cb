#include "runtime/store/safetensors.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/files.h"
#include "runtime/store/checksum.h"

enum { LARGEST_HEADER = 100000000 }; /* the reference reader's limit */

static int widest_first(const void *left, const void *right) {
    const struct stored_tensor *a = left, *b = right;
    int wider = (int)type_size(b->layout.type) - (int)type_size(a->layout.type);
    return wider ? wider : strcmp(a->name, b->name);
}

static json_t *entry_for(const struct stored_tensor *tensor, uint64_t offset) {
    json_t *shape = json_array();
    for (uint32_t i = 0; i < tensor->layout.dimensions; i++) {
        if (json_array_append_new(shape, json_integer((json_int_t)tensor->layout.shape[i])) < 0) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{ss so s[II]}", "dtype", type_name(tensor->layout.type), "shape", shape,
                     "data_offsets", (json_int_t)offset,
                     (json_int_t)offset + (json_int_t)tensor->bytes);
}

int safetensors_header(struct stored_tensor *tensors, size_t count, struct buffer *header,
                       struct fault *fault) {
    qsort(tensors, count, sizeof *tensors, widest_first);
    /* transformers refuses a file whose metadata names no format. */
    json_t *entries = json_pack("{s{ss}}", "__metadata__", "format", "pt");
    bool whole = entries != NULL;
    for (uint64_t i = 0, offset = 0; whole && i < count; offset += tensors[i++].bytes)
        whole = json_object_set_new(entries, tensors[i].name, entry_for(&tensors[i], offset)) == 0;
    char *text = whole ? json_dumps(entries, JSON_COMPACT) : NULL;
    json_decref(entries);
    if (!text)
        return fail(fault, "out of memory");
    uint64_t size = round_up(strlen(text), 8);
    buffer_append(header, &size, sizeof size);
    buffer_printf(header, "%-*s", (int)size, text);
    free(text);
    if (size > LARGEST_HEADER)
        return fail(fault, "the tensors' names need a header of over %d bytes", LARGEST_HEADER);
    return header->failed ? fail(fault, "out of memory") : 0;
}

static bool parse_entry(json_t *entry, struct stored_tensor *tensor) {
    const char *dtype = NULL;
    json_t *shape = NULL;
    json_int_t begin = 0, end = 0;
    if (json_unpack(entry, "{ss so s[II!]}", "dtype", &dtype, "shape", &shape, "data_offsets",
                    &begin, &end) < 0 ||
        !json_is_array(shape) || json_array_size(shape) > ACCEL_MAX_DIMENSIONS)
        return false;
    unsigned type = 0;
    while (type < TYPE_COUNT && strcmp(dtype, type_name(type)) != 0)
        type++;
    if (type == TYPE_COUNT || begin < 0 || end < begin)
        return false;
    tensor->layout = (struct layout){.type = type, .dimensions = (uint32_t)json_array_size(shape)};
    for (uint32_t i = 0; i < tensor->layout.dimensions; i++) {
        if (!json_is_integer(json_array_get(shape, i)))
            return false;
        tensor->layout.shape[i] = (uint64_t)json_integer_value(json_array_get(shape, i));
    }
    tensor->offset = (uint64_t)begin;
    return layout_bytes(&tensor->layout, &tensor->bytes) &&
           tensor->bytes == (uint64_t)(end - begin);
}

/* The checksum is kept as a signed number, since JSON's integers are. */
static int add_entry(json_t *catalog, const char *name, json_t *entry, const char *file,
                     uint64_t start, const uint64_t *checksum) {
    json_t *place = checksum ? json_pack("[sII]", file, (json_int_t)start, (json_int_t)*checksum)
                             : json_pack("[sI]", file, (json_int_t)start);
    return json_object_set_new(entry, "place", place) < 0 ? -1
                                                          : json_object_set(catalog, name, entry);
}

static int add_entries(json_t *catalog, json_t *entries, const char *file, uint64_t start,
                       const struct file_record *record, struct fault *fault) {
    json_object_del(entries, "__metadata__");
    const char *name = NULL;
    json_t *entry = NULL;
    size_t piece = 0;
    json_object_foreach (entries, name, entry) {
        struct stored_tensor tensor;
        if (!parse_entry(entry, &tensor) || tensor.offset + tensor.bytes > record->bytes - start ||
            (record->pieces && !file_record_piece(record, ++piece, &tensor.checksum)))
            return fail(fault, "its entry for \"%.255s\" is malformed", name);
        if (json_object_get(catalog, name))
            return fail(fault, "another part holds \"%.255s\" too", name);
        if (add_entry(catalog, name, entry, file, start, record->pieces ? &tensor.checksum : NULL) <
            0) {
            errno = ENOMEM;
            return fail(fault, "out of memory");
        }
    }
    return 0;
}

/* With the length that precedes it. */
static int read_header(int fd, const struct file_record *record, struct buffer *header,
                       struct fault *fault) {
    uint64_t size = 0, checksum = 0;
    if (file_read_at(fd, &size, sizeof size, 0) < 0)
        return fail(fault, "cannot read its header: %s", strerror(errno));
    errno = 0;
    if (size > LARGEST_HEADER || size + sizeof size > record->bytes)
        return fail(fault, "its header's length is impossible");
    buffer_append(header, &size, sizeof size);
    char *text = buffer_extend(header, size);
    if (!text || file_read_at(fd, text, size, sizeof size) < 0)
        return fail(fault, "cannot read its header: %s", strerror(errno));
    errno = 0;
    if (record->pieces && (!file_record_piece(record, 0, &checksum) ||
                           checksum != XXH3_64bits(header->data, header->size)))
        return fail(fault, "its header does not match its checksum");
    return 0;
}

int catalog_add(json_t *catalog, const char *file, int fd, const struct file_record *record,
                struct fault *fault) {
    struct buffer header = {0};
    int result = read_header(fd, record, &header, fault);
    if (result == 0) {
        json_t *entries = json_loadb(header.data + sizeof(uint64_t), header.size - sizeof(uint64_t),
                                     JSON_REJECT_DUPLICATES, NULL);
        errno = 0;
        result = json_is_object(entries)
                     ? add_entries(catalog, entries, file, header.size, record, fault)
                     : fail(fault, "its header is not a JSON object");
        json_decref(entries);
    }
    buffer_free(&header);
    return result;
}

bool catalog_find(const json_t *catalog, const char *name, struct stored_tensor *tensor) {
    *tensor = (struct stored_tensor){.name = name};
    json_t *entry = json_object_get(catalog, name);
    if (!entry || !parse_entry(entry, tensor))
        return false;
    const json_t *place = json_object_get(entry, "place");
    tensor->file = json_string_value(json_array_get(place, 0));
    tensor->offset += (uint64_t)json_integer_value(json_array_get(place, 1));
    tensor->checksum = (uint64_t)json_integer_value(json_array_get(place, 2));
    tensor->has_checksum = json_array_size(place) > 2;
    return true;
}
