/* The checkpoint reader. Each input is tried as a manifest and as a part, both as it is and with
 * the checksums or the length put right, since mutation would rarely get past those. */
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "runtime/store/checksum.h"
#include "runtime/store/reader.h"
#include "tests/fuzz/fuzz.h"

enum { TENSOR_BYTES = 64, MOST_PIECES = 6 };

static const char *const part_names[] = {"state.safetensors", "optimizer-00001.safetensors"};
static char folder[] = "/tmp/accel-fuzz-XXXXXX";

static void remove_folder(void) {
    for (size_t i = 0; i < COUNT_OF(part_names); i++)
        unlink(path_join(folder, part_names[i]).text);
    unlink(path_join(folder, MANIFEST_NAME).text);
    rmdir(folder);
}

static void put_file(const char *name, const struct buffer *content) {
    static bool is_made;
    if (!is_made)
        REQUIRE(mkdtemp(folder) && atexit(remove_folder) == 0);
    is_made = true;
    int fd = open(path_join(folder, name).text, O_WRONLY | O_CREAT, 0600);
    REQUIRE(fd >= 0 && file_write_all(fd, content->data, content->size) == 0 &&
            ftruncate(fd, (off_t)content->size) == 0);
    close(fd);
}

/* Whatever is accepted can be written again, and then reads back the same. */
static void check_round_trip(const struct manifest *manifest) {
    struct buffer first = {0}, second = {0};
    struct manifest again;
    struct fault fault;
    REQUIRE(manifest_encode(manifest, &first, &fault) == 0);
    REQUIRE(manifest_decode(&again, first.data, first.size, &fault) == 0);
    REQUIRE(manifest_encode(&again, &second, &fault) == 0);
    REQUIRE(strcmp(first.data, second.data) == 0);
    manifest_free(&again);
    buffer_free(&first);
    buffer_free(&second);
}

static void read_manifest(const char *text, size_t size) {
    struct manifest manifest;
    struct fault fault = {{0}};
    const char *name = NULL;
    json_t *record = NULL;
    if (manifest_decode(&manifest, text, size, &fault) == 0) {
        check_round_trip(&manifest);
        json_object_foreach (manifest.files, name, record) {
            REQUIRE(!strchr(name, '/'));
        }
    } else {
        REQUIRE(fault.text[0]);
    }
    manifest_free(&manifest);
}

/* A tensor is read into memory of just its size, and gives the file's bytes or an error. */
static void check_tensors(const struct checkpoint *checkpoint, const struct buffer *part) {
    json_t *catalog = checkpoint->catalogs[PART_STATE], *entry = NULL;
    struct stored_tensor tensor;
    struct fault fault;
    const char *name = NULL;
    json_object_foreach (catalog, name, entry) {
        REQUIRE(catalog_find(catalog, name, &tensor));
        REQUIRE(tensor.offset >= sizeof(uint64_t) && tensor.offset <= part->size);
        REQUIRE(tensor.bytes <= part->size - tensor.offset);
        char *data = malloc(tensor.bytes + 1);
        REQUIRE(data);
        bool is_sound = !tensor.has_checksum ||
                        tensor.checksum == XXH3_64bits(part->data + tensor.offset, tensor.bytes);
        REQUIRE(checkpoint_read(checkpoint, &tensor, (struct place){.data = data}, NULL, &fault) ==
                (is_sound ? 0 : CHECKPOINT_DAMAGED));
        REQUIRE(memcmp(data, part->data + tensor.offset, tensor.bytes) == 0);
        free(data);
    }
    REQUIRE(!catalog_find(catalog, "__metadata__", &tensor));
}

/* In a checkpoint that has `copies` of it. With no pieces it is a part of format 1. */
static void read_part(const struct buffer *part, size_t header_bytes, size_t pieces,
                      size_t copies) {
    static const char zeros[TENSOR_BYTES];
    struct buffer checksums = {0}, text = {0};
    for (size_t i = 0; i < pieces; i++)
        buffer_printf(
            &checksums, "%016" PRIx64,
            (uint64_t)(i == 0 ? XXH3_64bits(part->data, header_bytes) : XXH3_64bits(zeros, 8 * i)));
    struct manifest manifest = {.cursor.loss_scale = 1,
                                .samples = 1,
                                .settings = json_object(),
                                .environment = json_object(),
                                .files = json_object()};
    for (size_t i = 0; i < copies; i++) {
        put_file(part_names[i], part);
        json_object_set_new(
            manifest.files, part_names[i],
            file_record_pack((struct file_record){.bytes = part->size,
                                                  .checksum = XXH3_64bits(part->data, part->size),
                                                  .pieces = checksums.data}));
    }
    struct checkpoint checkpoint;
    struct fault fault = {{0}};
    REQUIRE(manifest_encode(&manifest, &text, &fault) == 0);
    put_file(MANIFEST_NAME, &text);
    if (checkpoint_open(&checkpoint, folder, &fault) == 0) {
        REQUIRE(checkpoint_verify(&checkpoint, true, NULL, &fault) == 0);
        REQUIRE(copies == 1 || json_object_size(checkpoint.catalogs[PART_STATE]) == 0);
        check_tensors(&checkpoint, part);
        checkpoint_close(&checkpoint);
    } else {
        REQUIRE(fault.text[0]);
    }
    manifest_free(&manifest);
    buffer_free(&checksums);
    buffer_free(&text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *text = (const char *)data;
    struct buffer mended = {0};
    read_manifest(text, size);
    manifest_seal(text, size, &mended);
    read_manifest(mended.data, mended.size);

    buffer_truncate(&mended, 0);
    buffer_append(&mended, text, size);
    read_part(&mended, 0, 0, 1);

    static const char tensor_bytes[TENSOR_BYTES];
    buffer_truncate(&mended, 0);
    buffer_append(&mended, &(uint64_t){size}, sizeof(uint64_t));
    buffer_append(&mended, text, size);
    buffer_append(&mended, tensor_bytes, sizeof tensor_bytes);
    read_part(&mended, sizeof(uint64_t) + size, size % MOST_PIECES, size % 7 == 0 ? 2 : 1);
    buffer_free(&mended);
    return 0;
}
