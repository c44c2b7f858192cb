#include "runtime/store/safetensors.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/files.h"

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

static int check_entries(struct catalog *catalog, uint64_t data_size, struct fault *fault) {
    json_object_del(catalog->entries, "__metadata__");
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach (catalog->entries, name, entry) {
        struct stored_tensor tensor;
        if (!parse_entry(entry, &tensor) || tensor.offset + tensor.bytes > data_size)
            return fail(fault, "its entry for \"%.255s\" is malformed", name);
    }
    return 0;
}

int catalog_read(struct catalog *catalog, int fd, uint64_t file_size, struct fault *fault) {
    *catalog = (struct catalog){0};
    uint64_t size = 0;
    if (file_read_at(fd, &size, sizeof size, 0) < 0)
        return fail(fault, "cannot read its header: %s", strerror(errno));
    if (size > LARGEST_HEADER || size + sizeof size > file_size)
        return fail(fault, "its header's length is impossible");
    catalog->data_offset = size + sizeof size;

    char *text = malloc(size + 1);
    if (!text || file_read_at(fd, text, size, sizeof size) < 0) {
        fault_set(fault, "cannot read its header: %s", strerror(errno));
        free(text);
        return -1;
    }
    catalog->entries = json_loadb(text, size, JSON_REJECT_DUPLICATES, NULL);
    free(text);
    if (!json_is_object(catalog->entries))
        return fail(fault, "its header is not a JSON object");
    return check_entries(catalog, file_size - catalog->data_offset, fault);
}

bool catalog_find(const struct catalog *catalog, const char *name, struct stored_tensor *tensor) {
    *tensor = (struct stored_tensor){.name = name};
    json_t *entry = json_object_get(catalog->entries, name);
    if (!entry || !parse_entry(entry, tensor))
        return false;
    tensor->offset += catalog->data_offset;
    return true;
}

void catalog_free(struct catalog *catalog) {
    json_decref(catalog->entries);
    catalog->entries = NULL;
}
