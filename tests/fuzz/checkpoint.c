/* The checkpoint reader. Each input is tried as a manifest and as a safetensors file, both as it is
 * and with the checksum or length put right, since mutation would rarely get past those. */
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "config/base/files.h"
#include "runtime/store/manifest.h"
#include "runtime/store/safetensors.h"
#include "tests/fuzz/fuzz.h"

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
    if (manifest_decode(&manifest, text, size, &fault) == 0)
        check_round_trip(&manifest);
    else
        REQUIRE(fault.text[0]);
    manifest_free(&manifest);
}

static void check_tensors_lie_inside(const struct catalog *catalog, uint64_t file_size) {
    struct stored_tensor tensor;
    const char *name = NULL;
    json_t *entry = NULL;
    json_object_foreach (catalog->entries, name, entry) {
        REQUIRE(catalog_find(catalog, name, &tensor));
        REQUIRE(tensor.offset >= catalog->data_offset && tensor.offset <= file_size);
        REQUIRE(tensor.bytes <= file_size - tensor.offset);
    }
    REQUIRE(!catalog_find(catalog, "__metadata__", &tensor));
}

static void read_tensors(const char *data, size_t size) {
    int fd = memfd_create("tensors", 0);
    REQUIRE(fd >= 0 && file_write_all(fd, data, size) == 0);
    struct catalog catalog;
    struct fault fault = {{0}};
    if (catalog_read(&catalog, fd, size, &fault) == 0)
        check_tensors_lie_inside(&catalog, size);
    else
        REQUIRE(fault.text[0]);
    catalog_free(&catalog);
    close(fd);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const char *text = (const char *)data;
    read_manifest(text, size);
    read_tensors(text, size);

    struct buffer mended = {0};
    manifest_seal(text, size, &mended);
    read_manifest(mended.data, mended.size);

    static const char tensor_bytes[64];
    buffer_truncate(&mended, 0);
    buffer_append(&mended, &(uint64_t){size}, sizeof(uint64_t));
    buffer_append(&mended, text, size);
    buffer_append(&mended, tensor_bytes, sizeof tensor_bytes);
    read_tensors(mended.data, mended.size);
    buffer_free(&mended);
    return 0;
}
