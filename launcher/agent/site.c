#include "launcher/agent/site.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "launcher/base/old_logs.h"

static int enter(struct site *site, const char *name, struct fault *fault) {
    if (run_folder_visit(&site->folder, name, fault) < 0)
        return -1;
    if (!site->log_root.text[0]) {
        site->log_root = path_join(site->folder.shown.text, "logs");
        site->real_log_root = path_join(site->folder.path.text, "logs");
    }
    return 0;
}

int site_open(struct site *site, const struct plan *plan, bool *temporary, struct fault *fault) {
    const struct settings *settings = &plan->request->settings;
    const char *folder = settings_text(settings, LAUNCH_RUN_DIR);
    const char *logs = settings_text(settings, LAUNCH_LOG_DIR);
    *site = (struct site){.folder = NO_RUN_FOLDER, .log_number = -1};
    *temporary = plan->needs_logs && !folder && !logs;
    if (folder && enter(site, folder, fault) < 0)
        return -1;
    if (logs) {
        snprintf(site->log_root.text, sizeof site->log_root.text, "%s", logs);
        if (folder_make(logs) < 0 || access(logs, W_OK) < 0 ||
            !realpath(logs, site->real_log_root.text))
            return fail(fault, "cannot write in %s: %s",
                        settings_cite(settings, LAUNCH_LOG_DIR).text, strerror(errno));
    } else if (*temporary) {
        site->log_root = path_join(temporary_folder(), "accel-logs-XXXXXX");
        if (!mkdtemp(site->log_root.text))
            return fail(fault, "cannot make a folder for the logs: %s; name one with --log-dir",
                        strerror(errno));
    }
    return 0;
}

static void follow(struct site *site, const struct path *now) {
    const char *real = site->real_log_root.text, *before = site->folder.path.text;
    size_t size = strlen(before);
    if (strncmp(real, before, size) == 0 && (real[size] == '/' || real[size] == '\0')) {
        site->log_root = path_join(now->text, real[size] ? real + size + 1 : ".");
        site->real_log_root = site->log_root;
    }
    site->folder.shown = site->folder.path = *now;
}

int site_find(struct site *site, const char *name, struct fault *fault) {
    struct path now;
    if (site->folder.fd < 0)
        return *name ? enter(site, name, fault) : 0;
    if (run_folder_locate(&site->folder, &now, fault) < 0)
        return -1;
    if (strcmp(now.text, site->folder.path.text) != 0)
        follow(site, &now);
    return 0;
}

/* Numbered on from earlier jobs in the same folder, so that no log is ever overwritten. */
int site_make_log_folder(struct site *site, int number) {
    if (folder_make(site->log_root.text) < 0)
        return -1;
    for (;;) {
        site->log_number = number >= 0 ? number : site->next_log_number++;
        /* With a given number, other machines may share the folder. */
        if (mkdir(site_log_folder(site).text, 0777) == 0 || (number >= 0 && errno == EEXIST))
            return 0;
        if (errno != EEXIST) {
            site->log_number = -1;
            return -1;
        }
    }
}

struct path site_log_folder(const struct site *site) {
    return site->log_number < 0
               ? (struct path){""}
               : path_join(site->log_root.text, log_folder_name(site->log_number).text);
}
