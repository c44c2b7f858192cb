#include "launcher/plan/cli/help.h"

#include <stdio.h>
#include <string.h>

#include "launcher/plan/cli/flags.h"

enum { WIDTH = 100, HELP_COLUMN = 32 };

static void print_wrapped(const char *text, int column, int indent) {
    if (column >= indent && column > 0) {
        putchar('\n');
        column = 0;
    }
    for (bool first = true; *text; first = false) {
        int size = (int)strcspn(text, " ");
        if (!first && column + 1 + size > WIDTH) {
            putchar('\n');
            column = 0;
        }
        int gap = first || column == 0 ? indent - column : 1;
        column += printf("%*s%.*s", gap, "", size, text);
        text += size + (text[size] == ' ');
    }
    putchar('\n');
}

static void print_flag(const struct flag *flag) {
    int column = flag->letter ? printf("  -%c, ", flag->letter) : printf("      ");
    column += printf("--%s", flag->name);
    if (flag->placeholder)
        column += printf(" %s", flag->placeholder);
    print_wrapped(flag->help, column, HELP_COLUMN);
}

void help_print(void) {
    puts("usage: accel-launch [OPTIONS] PROGRAM [ARGS...]\n\n"
         "Starts PROGRAM as N workers and supervises them. Everything after PROGRAM is the "
         "program's.\nA TIME is 90, 90s, 10m or 2h.\n");
    for (enum setting_id id = 0; id < SETTING_COUNT; id++) {
        const struct setting_spec *spec = &setting_table[id];
        if (!spec->flag)
            continue;
        struct buffer help = {0};
        buffer_puts(&help, spec->help);
        if (spec->fallback)
            buffer_printf(&help, " Default: %s.", spec->fallback);
        print_flag(&(struct flag){spec->flag, id == LAUNCH_WORKERS ? 'n' : '\0', spec->placeholder,
                                  .help = buffer_text(&help)});
        buffer_free(&help);
    }
    for (const struct flag *flag = own_flags; flag->name; flag++)
        print_flag(flag);
    puts("\nFrom torchrun and `accelerate launch`, with dashes or underscores:\n");
    for (const struct flag *flag = foreign_flags; flag->name; flag++)
        print_flag(flag);
}

void help_print_settings(void) {
    static const char *const on_resume[] = {[RESUME_FREE] = "",
                                            [RESUME_ANNOUNCED] =
                                                " A change on resume is announced.",
                                            [RESUME_FIXED] = " Cannot change on resume."};
    for (enum setting_id id = 0; id < SETTING_COUNT; id++) {
        const struct setting_spec *spec = &setting_table[id];
        struct buffer text = {0};
        buffer_printf(&text, "%s Takes ", spec->help);
        value_describe(id, &text);
        if (spec->fallback)
            buffer_printf(&text, "; the default is %s", spec->fallback);
        buffer_printf(&text, ".%s", on_resume[spec->on_resume]);
        printf("- `%s`\n", spec->name);
        print_wrapped(buffer_text(&text), 0, 2);
        buffer_free(&text);
    }
}
