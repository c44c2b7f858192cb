/* A manifest reads back whole, and any damage to it is noticed. */
#include "runtime/store/manifest.h"
#include "tests/unit/messages.h"

static struct manifest written, loaded;
static struct buffer text;
static struct fault fault;

static void encode(void) {
    buffer_truncate(&text, 0);
    cr_assert_eq(manifest_encode(&written, &text, &fault), 0, "%s", fault.text);
}

static void begin(void) {
    written = (struct manifest){
        .run_id = UINT64_MAX,
        .commit = 11,
        .kind = KIND_RESCUE,
        .workers = 3,
        .attempt = 2,
        .finished_early = true,
        .cursor = {.step = INT64_MAX,
                   .epoch = 4,
                   .position = 48,
                   .updates = 5,
                   .samples_applied = 6,
                   .loss_scale = 0.1,
                   .steady_updates = 7,
                   .overflows = 8},
        .samples = 100,
        .settings = json_pack("{ss}", "training.seed", "9"),
        .environment = json_pack("{ss}", "processor", "caf\u00E9"),
        .metrics_length = 5000000000,
        .is_kept = true,
        .files = json_pack(
            "{so so}", "model.safetensors",
            file_record_pack((struct file_record){
                .bytes = 6000000000, .checksum = 0x8000000000000001, .pieces = "00000000000000ab"}),
            "workers.safetensors", file_record_pack((struct file_record){.bytes = 80}))};
    buffer_puts(&written.metrics_lines, "{\"step\":1}\n{\"step\":2}\n");
    encode();
}

static void end(void) {
    manifest_free(&written);
    manifest_free(&loaded);
    buffer_free(&text);
}

TestSuite(manifest, .init = begin, .fini = end);

static int decode(const char *data, size_t size) {
    manifest_free(&loaded);
    return manifest_decode(&loaded, data, size, &fault);
}

/* Replaces a part and puts the checksum right, as another program might. */
static int decode_edited(const char *part, const char *replacement) {
    const char *rest = strchr(text.data, '\n') + 1, *found = strstr(rest, part);
    cr_assert(found, "no %s", part);
    struct buffer edited = {0}, sealed = {0};
    buffer_printf(&edited, "%.*s%s%s", (int)(found - rest), rest, replacement,
                  found + strlen(part));
    manifest_seal(edited.data, edited.size, &sealed);
    int result = decode(sealed.data, sealed.size);
    buffer_free(&edited);
    buffer_free(&sealed);
    return result;
}

Test(manifest, every_field_reads_back) {
    cr_assert_eq(decode(text.data, text.size), 0, "%s", fault.text);
    cr_expect(loaded.run_id == UINT64_MAX && loaded.commit == 11 && loaded.kind == KIND_RESCUE);
    cr_expect(loaded.workers == 3 && loaded.attempt == 2 && loaded.finished_early);
    cr_expect(loaded.samples == 100 && loaded.metrics_length == 5000000000);
    cr_expect_arr_eq(&loaded.cursor, &written.cursor, sizeof loaded.cursor);
    cr_expect(json_equal(loaded.files, written.files) && loaded.is_kept);
    cr_expect(json_equal(loaded.settings, written.settings));
    cr_expect(json_equal(loaded.environment, written.environment));
    cr_expect_str_eq(loaded.metrics_lines.data, written.metrics_lines.data);
}

Test(manifest, a_stream_stays_a_stream) {
    written.samples = ACCEL_STREAM;
    encode();
    cr_assert_eq(decode(text.data, text.size), 0, "%s", fault.text);
    cr_expect_eq(loaded.samples, ACCEL_STREAM);
}

Test(manifest, any_flipped_bit_is_noticed) {
    unsigned char *bytes = (unsigned char *)text.data;
    for (size_t bit = 0; bit < 8 * text.size; bit++) {
        bytes[bit / 8] ^= 1U << bit % 8;
        cr_assert_eq(decode(text.data, text.size), MANIFEST_DAMAGED, "bit %zu", bit);
        bytes[bit / 8] ^= 1U << bit % 8;
    }
    expect_mention(&fault, "does not match its checksum");
}

Test(manifest, any_other_length_is_noticed) {
    for (size_t size = 0; size < text.size; size++)
        cr_assert_eq(decode(text.data, size), MANIFEST_DAMAGED, "size %zu", size);
    buffer_puts(&text, "\n");
    cr_expect_eq(decode(text.data, text.size), MANIFEST_DAMAGED);
}

Test(manifest, impossible_values_are_refused_despite_a_right_checksum) {
    static const char *const edits[][2] = {
        {"\"format\": 2", "\"format\": 0"},
        {"\"commit\": 11", "\"commit\": -1"},
        {"\"commit\": 11", "\"commit\": 11, \"commit\": 12"},
        {"\"epoch\": 4,", ""},
        {"\"updates\": 5", "\"updates\": 5.5"},
        {"\"position\": 48", "\"position\": 100"},
        {"\"loss_scale\": ", "\"loss_scale\": -"},
        {"rescue", "other"},
        {"\"9\"", "9"},
        {"model.safetensors", "../model.safetensors"},
        {"model.safetensors", "model-/../a.safetensors"},
        {"00000000000000ab", "0000000000000ab"},
        {"8000000000000001", "800000000000000g"},
    };
    for (size_t i = 0; i < COUNT_OF(edits); i++) {
        cr_expect_eq(decode_edited(edits[i][0], edits[i][1]), MANIFEST_DAMAGED, "%s", edits[i][1]);
        expect_mention(&fault, "malformed");
    }
}

Test(manifest, unknown_fields_are_passed_over) {
    cr_expect_eq(decode_edited("\"commit\"", "\"later\": [], \"commit\""), 0);
}

Test(manifest, a_newer_format_is_not_mistaken_for_damage) {
    cr_expect_eq(decode_edited("\"format\": 2", "\"format\": 99"), MANIFEST_TOO_NEW);
    expect_mention(&fault, "format 99");
}
