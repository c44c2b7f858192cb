/* What the handlers of flags, ours and the foreign ones, do to a request. */
#include "launcher/plan/cli/flags.h"

#include <string.h>

#include "launcher/base/support.h"

int flag_set(const struct flag_use *use, const char *name, const char *value) {
    char *section = format_text("%s", name), *dot = strchr(section, '.');
    if (dot)
        *dot = '\0';
    int result =
        settings_set_named(&use->request->settings, dot ? section : "", dot ? dot + 1 : name, value,
                           LAYER_FLAG, use->typed, use->fault);
    free(section);
    return result;
}

int flag_set_target(const struct flag_use *use) {
    return flag_set(use, use->flag->target, use->value);
}

/* torchrun and Accelerate both take port 0 to mean a free one. */
int flag_set_port_to(const struct flag_use *use, const char *port) {
    return flag_set(use, "launch.master_port", strcmp(port, "0") == 0 ? "auto" : port);
}

int flag_set_port(const struct flag_use *use) {
    return flag_set_port_to(use, use->value);
}

void request_warn(struct request *request, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&request->warnings, format, arguments);
    va_end(arguments);
    buffer_append(&request->warnings, "", 1);
}
