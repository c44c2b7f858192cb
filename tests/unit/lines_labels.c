/* Two workers' bytes on their way to one screen. */
#include <criterion/criterion.h>
#include <string.h>

#include "examples/common/random.h"
#include "launcher/base/lines.h"

static struct screen screen;
static struct line_source sources[] = {{.screen = &screen, .label = "[0] "},
                                       {.screen = &screen, .label = "[1] "}};
static struct buffer out;

static void end(void) {
    lines_finish(&sources[0], &out);
    lines_finish(&sources[1], &out);
    buffer_free(&out);
}

static void feed(int rank, const char *text) {
    lines_feed(&sources[rank], text, strlen(text), &out);
}

static void expect_shown(const char *text) {
    cr_assert_str_eq(buffer_text(&out), text);
    buffer_truncate(&out, 0);
}

TestSuite(lines, .fini = end);

Test(lines, an_unfinished_line_is_held_until_its_end_or_the_source_s) {
    feed(0, "one\n\ntw");
    feed(1, "other\nlast");
    feed(0, "o\n");
    lines_finish(&sources[1], &out);
    expect_shown("[0] one\n[0] \n[1] other\n[0] two\n[1] last\n");
}

Test(lines, a_bar_is_shown_live_and_again_after_an_interruption) {
    feed(0, "\r10%");
    feed(0, "\r20%");
    expect_shown("\r[0] 10%\r[0] 20%");
    feed(1, "news\n");
    feed(0, " done\n");
    expect_shown("\n[1] news\n\r[0] 20% done\n");
}

Test(lines, a_split_crlf_is_one_ending) {
    feed(0, "dos\r");
    feed(1, "other\n");
    feed(0, "\n");
    expect_shown("[1] other\n[0] dos\r\n");
}

Test(lines, a_prompt_that_was_shown_is_not_repeated) {
    feed(0, "(Pdb) ");
    cr_assert(lines_at_prompt(&sources[0]));
    lines_show_unfinished(&sources[0], &out);
    lines_show_unfinished(&sources[0], &out);
    feed(0, "42\nhalf a ");
    cr_assert_not(lines_at_prompt(&sources[0]));
    expect_shown("[0] (Pdb) 42\n");
}

Test(lines, a_lone_worker_s_bytes_pass_unchanged_and_the_launcher_starts_a_new_line) {
    sources[0].label[0] = '\0';
    feed(0, "a\r\nb");
    lines_finish(&sources[0], &out);
    expect_shown("a\r\nb");
    screen_interrupt(&screen, &out);
    expect_shown("\n");
}

Test(lines, an_endless_line_is_passed_on_in_parts) {
    static char chunk[50000];
    memset(chunk, 'x', sizeof chunk);
    for (int i = 0; i < 100; i++) {
        lines_feed(&sources[0], chunk, sizeof chunk, &out);
        cr_assert_lt(sources[0].line.size, LONGEST_LINE);
    }
    lines_finish(&sources[0], &out);
    cr_assert_eq(out.size, 100 * sizeof chunk + strlen("[0] \n"));
}

Test(lines, lines_stay_whole_and_in_order_however_they_are_cut) {
    struct buffer texts[2] = {0}, seen[2] = {0};
    uint64_t random = 1;
    size_t fed[2] = {0};
    for (int line = 0; line < 4000; line++)
        buffer_printf(&texts[line % 2], "%*d\n", (int)(random_next(&random) % 90), line);
    while (fed[0] < texts[0].size || fed[1] < texts[1].size) {
        uint64_t rank = random_next(&random) % 2;
        size_t size = min_u64(random_next(&random) % 200, texts[rank].size - fed[rank]);
        lines_feed(&sources[rank], texts[rank].data + fed[rank], size, &out);
        fed[rank] += size;
    }
    for (const char *line = out.data; *line; line += strcspn(line, "\n") + 1)
        buffer_append(&seen[line[1] == '1'], line + 4, strcspn(line, "\n") - 3);
    for (int rank = 0; rank < 2; rank++) {
        cr_assert(strcmp(buffer_text(&seen[rank]), buffer_text(&texts[rank])) == 0);
        buffer_free(&texts[rank]);
        buffer_free(&seen[rank]);
    }
}
