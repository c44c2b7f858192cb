/* INI files as people save them give the clean file's result, or a message with the cause. */
#include <iconv.h>

#include "config/ini_reader.h"
#include "tests/unit/messages.h"

static struct settings settings;
static struct fault fault;

static void end(void) {
    settings_free(&settings);
}

TestSuite(ini, .fini = end);

static int read_bytes(const char *data, size_t size) {
    settings_free(&settings);
    cr_assert_eq(settings_init(&settings, &fault), 0);
    return ini_read(&settings, "a.ini", data, size, &fault);
}

static void is_accepted(const char *text) {
    cr_assert_eq(read_bytes(text, strlen(text)), 0, "%s", fault.text);
}

static void is_refused(const char *text, const char *place, const char *advice) {
    cr_assert_lt(read_bytes(text, strlen(text)), 0, "accepted: %.200s", text);
    cr_expect(strncmp(fault.text, place, strlen(place)) == 0, "not %s: %s", place, fault.text);
    expect_mention(&fault, advice);
}

static void expect_the_clean_result(void) {
    cr_expect_str_eq(settings_cite(&settings, TRAINING_MICRO_BATCH).text,
                     "training.micro_batch = 8 (a.ini:2)");
    cr_expect_str_eq(settings_cite(&settings, LAUNCH_INJECT).text, "launch.inject = off (a.ini:4)");
}

static void is_like_the_clean_file(const char *text) {
    is_accepted(text);
    expect_the_clean_result();
}

static void variable_reads_as(const char *written, const char *value) {
    struct buffer text = {0};
    buffer_printf(&text, "[env]\nMixed_Case =%s\n", written);
    is_accepted(text.data);
    buffer_free(&text);
    cr_assert_eq(settings.variable_count, 1);
    cr_expect_str_eq(settings.variables[0].name, "Mixed_Case");
    cr_expect_str_eq(settings.variables[0].setting.value.text, value);
}

static void repeat(struct buffer *text, const char *part, size_t times) {
    for (size_t i = 0; i < times; i++)
        buffer_puts(text, part);
}

Test(ini, any_line_end_counts_as_one_line) {
    is_like_the_clean_file("[training]\nmicro_batch = 8\n[launch]\ninject = off");
    is_like_the_clean_file("[training]\r\nmicro_batch = 8\r\n[launch]\r\ninject = off\r\n");
    is_like_the_clean_file("[training]\rmicro_batch = 8\r[launch]\rinject = off\r");
    is_refused("[launch]\r\r\rzzz", "a.ini:4: ", "zzz");
}

Test(ini, unicode_encodings_are_known_by_their_marks) {
    static const char *const forms[] = {"UTF-8", "UTF-16LE", "UTF-16BE", "UTF-32LE", "UTF-32BE"};
    char text[] = "\uFEFF[training]\r\nmicro_batch = 8\r\n[launch]\r\ninject = off\r\n"
                  "run_dir = d\u00E9j\u00E0\U0001F600\r\n";
    for (size_t i = 0; i < COUNT_OF(forms); i++) {
        char encoded[512], *in = text, *out = encoded;
        size_t left = strlen(in), room = sizeof encoded;
        iconv_t converter = iconv_open(forms[i], "UTF-8");
        cr_assert_eq(iconv(converter, &in, &left, &out, &room), 0);
        iconv_close(converter);
        cr_assert_eq(read_bytes(encoded, sizeof encoded - room), 0, "%s", fault.text);
        expect_the_clean_result();
        cr_expect_str_eq(settings_text(&settings, LAUNCH_RUN_DIR), "d\u00E9j\u00E0\U0001F600");
    }
}

Test(ini, case_and_dashes_do_not_matter) {
    is_like_the_clean_file("[TRAINING]\nMicro-Batch = 8\n[Launch]\nINJECT = False\n");
}

Test(ini, an_indented_key_does_not_continue_the_one_before) {
    is_like_the_clean_file(" [ training ]\n\tmicro_batch:8\n  [launch]\n    inject\t=\tno \n"
                           "      workers=2\n");
    cr_expect_eq(settings_count(&settings, LAUNCH_WORKERS), 2);
}

Test(ini, pasted_blanks_and_quotes_are_understood) {
    is_like_the_clean_file("[training]\nmicro_batch\u00A0=\u00A0\u201C8\u201D\u200B\n"
                           "\uFEFF[launch]\ninject = \u2018off\u2019\n");
}

Test(ini, comments_may_follow_anything) {
    is_like_the_clean_file("[training] # a = b\nmicro_batch = 8 ; it's [c]\n[launch];d\n"
                           "inject = 'off'# \"e\n; inject = on\n  # caf\xE9\n");
}

Test(ini, values_keep_what_is_not_a_comment) {
    variable_reads_as(" a#b;c", "a#b;c");
    variable_reads_as(" \" a ; b # c \" # d", " a ; b # c ");
    variable_reads_as(" '\"a\" \"b\"'", "\"a\" \"b\"");
    variable_reads_as(" x=1:y=\"2\"", "x=1:y=\"2\"");
    variable_reads_as(" C:\\new\\", "C:\\new\\");
    variable_reads_as(" # nothing", "");
}

Test(ini, wrong_quotes_are_refused_rather_than_kept) {
    is_refused("[launch]\nrun_dir = \"out\n", "a.ini:2: ", "lacks its closing quote");
    is_refused("[launch]\nrun_dir = \"out\" // note\n", "a.ini:2: ", "after its closing quote");
    is_refused("[env]\nA = \"a #b\" c\n", "a.ini:2: ", "the other kind of quotes");
}

Test(ini, the_tail_of_a_long_comment_is_not_a_key) {
    for (size_t length = 180; length < 220; length++) {
        struct buffer text = {0};
        buffer_puts(&text, "[training]\nmicro_batch = 8\n[launch] #");
        repeat(&text, " ", length);
        buffer_puts(&text, "workers = 3\ninject = off\n#");
        repeat(&text, " ", length);
        buffer_puts(&text, "workers = 3\n");
        is_like_the_clean_file(text.data);
        cr_expect(settings_is(&settings, LAUNCH_WORKERS, "auto"));
        buffer_free(&text);
    }
}

Test(ini, a_value_is_whole_up_to_the_limit) {
    struct buffer text = {0};
    buffer_puts(&text, "[env]\nA = ");
    repeat(&text, "x=", LONGEST_VALUE / 2);
    is_accepted(text.data);
    cr_expect_str_eq(settings.variables[0].setting.value.text, text.data + strlen("[env]\nA = "));
    buffer_puts(&text, "x");
    is_refused(text.data, "a.ini:2: ", "has 32769 bytes; the limit is 32768");
    buffer_free(&text);
}

Test(ini, variables_and_keys_have_limits) {
    struct buffer text = {0};
    buffer_puts(&text, "[env]\n");
    for (int i = 0; i < MOST_VARIABLES; i++)
        buffer_printf(&text, "V%d = 1\n", i);
    is_accepted(text.data);
    buffer_puts(&text, "ONE_MORE = 1\n");
    is_refused(text.data, "a.ini:1026: ", "room for 1024 variables");

    buffer_truncate(&text, strlen("[env]\n"));
    repeat(&text, "K", 5000);
    buffer_puts(&text, " = 1\n");
    is_refused(text.data, "a.ini:2: ", "is longer than");
    buffer_free(&text);
}

Test(ini, an_empty_file_changes_nothing) {
    is_accepted("");
    is_accepted("\uFEFF");
    is_accepted("\xFF\xFE");
    is_accepted("\n\n[launch]\n");
    cr_expect_eq(settings.of[LAUNCH_WORKERS].layer, LAYER_DEFAULT);
}

Test(ini, unknown_names_come_with_the_likely_one) {
    is_refused("\n[launch]\nwrokers = 2\n",
               "a.ini:3: ", "unknown key \"wrokers\" in [launch]; did you mean \"workers\"?");
    is_refused("[launch]\nseed = 2\n", "a.ini:2: ", "did you mean \"seed\" in [training]?");
    is_refused("[scheduler]\nlr = 2\n", "a.ini:2: ", "did you mean \"learning_rate\"?");
    is_refused("workers = 2\n", "a.ini:1: ", "did you mean \"workers\" in [launch]?");
    is_refused("[trainnig]\n", "a.ini:1: ", "did you mean [training]?");
    is_refused("[zzz]\n", "a.ini:1: ", "the sections are [launch]");
    is_refused("[launch]\nzzz = 2\n", "a.ini:2: ", "--help-settings");
    is_refused("[env]\nexport A = 2\n", "a.ini:2: ", "use letters, digits and _");
}

Test(ini, duplicates_and_conflicts_name_both_lines) {
    is_refused("[launch]\nrun_dir = a\n[LAUNCH]\nRun-Dir = a\n",
               "a.ini:4: ", "launch.run_dir is already set at a.ini:2");
    is_refused("[env]\nA = 1\nA = 2\n", "a.ini:3: ", "A is already set at a.ini:2");
    is_refused("[training]\nepochs = 1\nsteps = 2\n",
               "a.ini:3: ", "conflicts with training.epochs = 1 (a.ini:2)");
    is_refused("[training]\naccumulation_steps = 1\nglobal_batch = 2\n",
               "a.ini:3: ", "conflicts with training.accumulation_steps = 1 (a.ini:2)");
}

Test(ini, the_first_malformed_line_is_named) {
    is_refused("[launch]\nworkers 2\nzzz\n", "a.ini:2: ", "expected \"key = value\"");
    is_refused("[launch]\n= 2\n", "a.ini:2: ", "expected \"key = value\"");
    is_refused("[launch]\nworkers ; 2 = two\nzzz = 1\n", "a.ini:2: ", "expected \"key = value\"");
    is_refused("[launch\n", "a.ini:1: ", "lacks its closing ]");
    is_refused("[launch] workers = 2\n", "a.ini:1: ", "a line of its own");
    is_refused("[launch]\nworkers = 0\nzzz\n", "a.ini:2: ", "from 1 to 1024");
}

Test(ini, what_is_not_text_is_refused_as_such) {
    is_refused("[launch]\nrun_dir = caf\xE9\n", "a.ini:2: ", "save the file as UTF-8");
    is_refused("\xFF\xFE[", "a.ini: ", "begins like UTF-16LE but is not");
    cr_assert_lt(read_bytes("[launch]\n\0workers = 2\n", 22), 0);
    expect_mention(&fault, "NUL bytes");
}

Test(ini, a_damaged_file_is_refused_rather_than_guessed_at) {
    is_refused("[launch]\r\nworkers = 2\r\n\x1A", "a.ini: ", "holds a ^Z");
    is_refused("[launch]\r\r\nworkers = 2\r\r\n", "a.ini: ", "ends in CR CR LF");
    cr_assert_lt(read_bytes("#\0\n\0", 4), 0);
    expect_mention(&fault, "UTF-16 without a byte-order mark");
}

Test(ini, a_long_path_keeps_its_file_name_and_line) {
    struct buffer name = {0};
    repeat(&name, "folder/", 100);
    buffer_puts(&name, "deep.ini");
    is_accepted("");
    cr_assert_lt(ini_read(&settings, name.data, "\nzzz", 4, &fault), 0);
    expect_mention(&fault, "folder/deep.ini:2: ");
    buffer_free(&name);
}
