#include "launcher/agent/visit.h"

#include <errno.h>
#include <string.h>

#include "launcher/agent/reporting.h"

void visit_prepare(struct visit *visit, const struct agent *agent, bool opens_logs) {
    const struct start *start = &agent->attempt.start;
    *visit = (struct visit){.site = agent->site,
                            .had_folder = agent->site.folder.fd >= 0,
                            .first = start->first_rank,
                            .count = start->workers,
                            .log_number = start->log_number};
    if (settings_has_number(agent->settings, LAUNCH_LOG_LIMIT_MIB))
        visit->log_limit_bytes = settings_count(agent->settings, LAUNCH_LOG_LIMIT_MIB) << 20;
    if (!opens_logs)
        return;
    visit->name = agent->folder_name;
    if (agent->site.log_number < 0)
        visit->logs = (struct logs **)allocate((size_t)visit->count, sizeof(struct logs *));
}

static int open_logs(struct visit *visit) {
    struct site *site = &visit->site;
    if (site_make_log_folder(site, visit->log_number) < 0)
        return -1;
    for (int i = 0; i < visit->count; i++)
        if (!(visit->logs[i] = logs_open(site->log_root.text, site->log_number, visit->first + i,
                                         visit->log_limit_bytes)))
            return -1;
    return 0;
}

void visit_make(struct visit *visit) {
    visit->result = site_find(&visit->site, visit->name.text, &visit->fault);
    if (visit->result == 0 && visit->logs && visit->site.log_root.text[0] && open_logs(visit) < 0)
        visit->log_error = errno;
}

static void adopt(const struct visit *visit, struct agent *agent) {
    struct attempt *attempt = &agent->attempt;
    bool is_news = attempt->stage == PREPARING || visit->site.folder.fd != agent->site.folder.fd ||
                   strcmp(visit->site.log_root.text, agent->site.log_root.text) != 0;
    agent->site = visit->site;
    struct path logs = site_log_folder(&agent->site);
    if (is_news && attempt->start.place == 0)
        tell_text(agent, TEXT_LOGS, attempt->first, logs.text, strlen(logs.text));
    if (is_news && visit->log_error)
        tell_user(agent, "warning", "cannot keep logs in %s: %s; the job goes on",
                  agent->site.log_root.text, strerror(visit->log_error));
}

void visit_finish(struct visit *visit, struct agent *agent) {
    for (int i = 0; visit->logs && i < visit->count; i++) {
        if (agent && visit->logs[i])
            stream_log_to(agent->attempt.workers[i].streams, visit->logs[i]);
        else
            logs_discard(visit->logs[i]);
    }
    free((void *)visit->logs);
    if (agent)
        adopt(visit, agent);
    else if (!visit->had_folder)
        run_folder_close(&visit->site.folder);
}
