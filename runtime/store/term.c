#include "runtime/store/term.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "config/base/number.h"
#include "runtime/protocol/result.h"
#include "runtime/store/fence.h"

int term_read(struct link *link, struct fault *fault) {
    const char *text = getenv(TERM_VARIABLE);
    int64_t term = 0;
    if (!text || !*text)
        return 0;
    if (!number_parse_count(text, &term) || term == 0)
        return fail_as(ACCEL_ERROR_SETTINGS, fault,
                       TERM_VARIABLE " is \"%.40s\", which is no term; unset it, since only "
                                     "accel-launch has a use for it",
                       text);
    /* A run that a worker starts in another folder inherits the variable, but has no part in the
     * term. Only node 0 is sure to see the folder that would tell. */
    if (!link_is_on_first_node(link) || fence_knows_term(link->folder.path.text, (uint64_t)term))
        link->term = (uint64_t)term;
    return 0;
}

struct path term_workspace(const struct link *link, const char *parent) {
    if (link->term > 0)
        return path_join(parent, fence_folder_name(link->term).text);
    struct path same;
    snprintf(same.text, sizeof same.text, "%s", parent);
    return same;
}

/* It touches the folder, because an NFS client would answer a mere look from its cache. */
int term_check(const struct link *link) {
    return link->term == 0
               ? 0
               : utimensat(link->folder.fd, fence_folder_name(link->term).text, NULL, 0);
}

bool term_has_ended(const struct link *link, struct fault *fault) {
    struct path folder;
    struct fault ignored;
    int cause = errno;
    /* If the whole run folder has gone, that is the better explanation. */
    bool has_ended = term_check(link) < 0 && (errno == ENOENT || errno == ESTALE) &&
                     run_folder_locate(&link->folder, &folder, &ignored) == 0;
    if (has_ended)
        fault_set(fault,
                  "this job may no longer write in %s, since its term, %" PRIu64
                  ", has ended: another coordinator has taken over, or somebody has removed %s",
                  folder.text, link->term, fence_folder_name(link->term).text);
    errno = cause;
    return has_ended;
}
