/* The short commands. */
#include <stdio.h>
#include <string.h>

#include "config/sources.h"
#include "launcher/commands/config/wizard.h"
#include "launcher/plan/plan.h"

int config_resolve(struct settings *settings, const char *file, struct fault *fault) {
    struct fault warning = {""};
    int result =
        settings_init(settings, fault) < 0 ? -1 : sources_read(settings, file, &warning, fault);
    if (warning.text[0])
        complain("%s", warning.text);
    return result < 0 ? -1 : settings_check(settings, fault);
}

int config_show(const struct call *call, struct fault *fault) {
    struct settings settings;
    int result = config_resolve(&settings, call->file, fault);
    if (result == 0)
        plan_print_settings(&settings);
    for (size_t i = 0; result == 0 && i < settings.variable_count; i++) {
        const struct variable *variable = &settings.variables[i];
        printf("  env.%-23s = %-12s (%s)\n", variable->name, variable->setting.value.text,
               variable->setting.origin);
    }
    settings_free(&settings);
    return result;
}

int config_check(const struct call *call, struct fault *fault) {
    struct document document;
    int result = document_open(&document, call->count > 0 ? call->words[0] : call->file, fault);
    if (result == 0 && !document.exists)
        result = fail(fault, "there is no file %s", document.path.text);
    if (result == 0 && (result = document_check(&document, fault)) == 0)
        printf("%s is sound\n", document.path.text);
    document_free(&document);
    return result;
}

static int change(const struct call *call, const char *value, struct fault *fault) {
    struct document document;
    bool opened = document_open(&document, call->file, fault) == 0;
    if (!opened && document.exists)
        fault_set(fault, "%s\n  Mend that in an editor first.", fault->text);
    bool done = opened && document_set(&document, call->words[0], value, fault) == 0 &&
                document_save(&document, fault) == 0;
    if (done)
        printf("wrote %s\n", document.path.text);
    document_free(&document);
    return done ? 0 : -1;
}

int config_set(const struct call *call, struct fault *fault) {
    return change(call, call->words[1], fault);
}

int config_unset(const struct call *call, struct fault *fault) {
    return change(call, NULL, fault);
}

/* As comments: a value here would override a program's own default. */
static void list_settings(struct buffer *out) {
    for (enum setting_id id = 0; id < SETTING_COUNT; id++) {
        const struct setting_spec *spec = &setting_table[id];
        size_t size = strcspn(spec->name, ".");
        if (id == 0 || strncmp(spec->name, setting_table[id - 1].name, size + 1) != 0)
            buffer_printf(out, "\n[%.*s]\n", (int)size, spec->name);
        document_describe(id, out);
        buffer_printf(out, "%s%s =%s%s\n", id == LAUNCH_WORKERS ? "" : ";", setting_key(id),
                      spec->fallback ? " " : "", spec->fallback ? spec->fallback : "");
    }
}

int config_default(const struct call *call, struct fault *fault) {
    struct document document;
    int result = document_open(&document, call->file, fault);
    if (result == 0 && document.exists)
        result = fail(fault, "%s exists, and stays as it is; remove it, or name another with -c",
                      document.path.text);
    list_settings(&document.text);
    if (result == 0 && (result = document_save(&document, fault)) == 0)
        printf("wrote %s\n", document.path.text);
    document_free(&document);
    return result;
}
