#include "launcher/commands/config/document.h"

#include <errno.h>
#include <libgen.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/encoding.h"
#include "config/ini_reader.h"
#include "config/sources.h"
#include "launcher/base/support.h"
#include "launcher/commands/config/slurm_terms.h"
#include "launcher/plan/placement.h"

static int parse(struct settings *settings, const char *name, const struct buffer *text,
                 struct fault *fault) {
    return settings_init(settings, fault) < 0
               ? -1
               : ini_read(settings, name, buffer_text(text), text->size, fault);
}

static struct path usual_file(void) {
    const char *named = getenv("ACCEL_CONFIG");
    struct stat status;
    struct path path = sources_personal_file("config.ini");
    if (named && *named)
        snprintf(path.text, sizeof path.text, "%s", named);
    else if (lstat("accel.ini", &status) == 0 && status.st_uid == geteuid())
        path = path_join(".", "accel.ini");
    return path;
}

int document_open(struct document *document, const char *named, struct fault *fault) {
    *document = (struct document){.path = usual_file()};
    if (named)
        snprintf(document->path.text, sizeof document->path.text, "%s", named);
    const char *path = document->path.text;
    document->exists = access(path, F_OK) == 0 || errno != ENOENT;
    if (document->exists && encoding_read_file(path, LARGEST_INI_FILE, &document->text, fault) < 0)
        return fail(fault, "cannot read %s: %s", path, fault->text);
    if (!document->exists)
        buffer_puts(
            &document->text,
            "# Settings for accel-launch. `accel-launch --help-settings` lists them all.\n");
    if (document->text.size > 0 && !ends_with(document->text.data, "\n"))
        buffer_puts(&document->text, "\n");
    return parse(&document->settings, path, &document->text, fault);
}

void document_free(struct document *document) {
    buffer_free(&document->text);
    settings_free(&document->settings);
}

const char *document_get(const struct document *document, enum setting_id id) {
    return document->settings.of[id].layer == LAYER_FILE ? settings_text(&document->settings, id)
                                                         : NULL;
}

void document_describe(enum setting_id id, struct buffer *out) {
    for (const char *help = setting_table[id].help; *help;) {
        size_t size = strlen(help);
        if (size > 96)
            size = (size_t)((const char *)memrchr(help, ' ', 96) - help);
        buffer_printf(out, "# %.*s\n", (int)size, help);
        help += size + (help[size] == ' ');
    }
}

/* Lines count from 1, and 0 is none. */
struct edit {
    int id; /* -1 for a variable */
    char section[32];
    const char *key;
    long own_line, rival_line, last_in_section;
};

static long line_of(const struct setting *setting) {
    return setting->layer == LAYER_FILE ? strtol(strrchr(setting->origin, ':') + 1, NULL, 10) : 0;
}

static int locate(const struct settings *settings, const char *name, struct edit *edit,
                  struct fault *fault) {
    *edit = (struct edit){.id = -1, .section = ENV_SECTION};
    if (strncasecmp(name, ENV_SECTION ".", strlen(ENV_SECTION ".")) == 0) {
        edit->key = strchr(name, '.') + 1;
        for (size_t i = 0; i < settings->variable_count; i++) {
            edit->last_in_section = line_of(&settings->variables[i].setting);
            edit->own_line = strcmp(settings->variables[i].name, edit->key) == 0
                                 ? edit->last_in_section
                                 : edit->own_line;
        }
        return 0;
    }
    if ((edit->id = setting_find_dotted(name, fault)) < 0)
        return -1;
    enum setting_id id = (enum setting_id)edit->id;
    size_t size = strcspn(setting_table[id].name, ".");
    snprintf(edit->section, sizeof edit->section, "%.*s", (int)size, setting_table[id].name);
    edit->key = setting_key(id);
    edit->own_line = line_of(&settings->of[id]);
    edit->rival_line = setting_rival(id) != id ? line_of(&settings->of[setting_rival(id)]) : 0;
    for (enum setting_id other = 0; other < SETTING_COUNT; other++)
        if (strncmp(setting_table[other].name, setting_table[id].name, size + 1) == 0 &&
            line_of(&settings->of[other]) > edit->last_in_section)
            edit->last_in_section = line_of(&settings->of[other]);
    return 0;
}

static bool is_plain(const char *value) {
    return *value && !strchr("\"' \t\xE2", *value) && !strpbrk(value, "#;") &&
           !strchr(" \t", value[strlen(value) - 1]);
}

static void append_assignment(struct buffer *out, const struct edit *edit, const char *value,
                              const char *comment) {
    const char *quote = is_plain(value) ? "" : strchr(value, '"') ? "'" : "\"";
    if (edit->own_line == 0 && edit->id >= 0)
        document_describe((enum setting_id)edit->id, out);
    buffer_printf(out, "%s = %s%s%s%s\n", edit->key, quote, value, quote, comment);
}

static void rewrite(const struct buffer *old, const struct edit *edit, const char *value,
                    struct buffer *out) {
    char *copy = format_text("%s", buffer_text(old)), *rest = copy;
    for (long number = 1; rest && *rest; number++) {
        char *line = strsep(&rest, "\n");
        if (number == edit->own_line && value)
            append_assignment(out, edit, value, ini_trailing_comment(line));
        else if (number != edit->own_line && !(number == edit->rival_line && value))
            buffer_printf(out, "%s\n", line);
        if (value && edit->own_line == 0 && number == edit->last_in_section)
            append_assignment(out, edit, value, "");
    }
    free(copy);
    if (value && edit->last_in_section == 0) {
        buffer_printf(out, "\n[%s]\n", edit->section);
        append_assignment(out, edit, value, "");
    }
}

/* Alone first, so that the message is about the value rather than a line that is not there yet. */
static int check_value(const struct edit *edit, const char *value, struct fault *fault) {
    struct settings alone;
    int result =
        settings_init(&alone, fault) < 0
            ? -1
            : settings_set_named(&alone, edit->section, edit->key, value, LAYER_FILE, "", fault);
    settings_free(&alone);
    if (result < 0)
        return fail(fault, "%s", fault->text + strspn(fault->text, ": "));
    return strpbrk(value, "\r\n") ? fail(fault, "a value must be one line") : 0;
}

int document_set(struct document *document, const char *name, const char *value,
                 struct fault *fault) {
    struct edit edit;
    if (locate(&document->settings, name, &edit, fault) < 0 ||
        (value && check_value(&edit, value, fault) < 0))
        return -1;
    struct document next = {.path = document->path, .exists = document->exists};
    rewrite(&document->text, &edit, value, &next.text);
    int result = parse(&next.settings, next.path.text, &next.text, fault) < 0 ? -1 : 0;
    if (result == 0 && value && strchr(value, '"') && strchr(value, '\'') && !is_plain(value))
        result = fail(fault, "a value that needs quotes cannot hold both kinds");
    if (result == 0 && next.text.size > LARGEST_INI_FILE)
        result = fail(fault, "the file would be over %d KiB", LARGEST_INI_FILE / 1024);
    if (result == 0 && value && edit.rival_line > 0)
        printf("  removed %s, which would conflict\n",
               settings_cite(&document->settings, setting_rival((enum setting_id)edit.id)).text);
    document_free(result < 0 ? &next : document);
    if (result == 0)
        *document = next;
    return result;
}

int document_check(const struct document *document, struct fault *fault) {
    return settings_check(&document->settings, fault) < 0 ||
                   slurm_terms_check(&document->settings, fault) < 0 ||
                   placement_count_nodes(&document->settings, fault) < 0
               ? -1
               : 0;
}

int document_save(const struct document *document, struct fault *fault) {
    if (document_check(document, fault) < 0)
        return -1;
    struct path target = document->path, folder, draft;
    struct stat old;
    mode_t mask = umask(0);
    umask(mask);
    /* Through a link, and with the mode that it had. */
    bool exists = realpath(document->path.text, draft.text) && stat(draft.text, &old) == 0;
    if (!exists && lstat(target.text, &old) == 0)
        return fail(fault, "cannot write %s: it is a link to nothing", target.text);
    target = folder = exists ? draft : target;
    if (exists && (!S_ISREG(old.st_mode) || access(target.text, W_OK) < 0))
        return fail(fault, "cannot write %s: it is not a writable file", document->path.text);
    snprintf(draft.text, sizeof draft.text, "%.4000s.XXXXXX", target.text);
    int fd = folder_make(dirname(folder.text)) < 0 ? -1 : mkstemp(draft.text);
    bool saved = fd >= 0 && fchmod(fd, exists ? old.st_mode & 0777 : 0666 & ~mask) == 0 &&
                 file_write_all(fd, document->text.data, document->text.size) == 0 &&
                 fsync(fd) == 0 && rename(draft.text, target.text) == 0;
    if (!saved)
        fault_set(fault, "cannot write %s: %s", document->path.text, strerror(errno));
    if (!saved && fd >= 0)
        unlink(draft.text);
    close_fd(&fd);
    return saved ? 0 : -1;
}
