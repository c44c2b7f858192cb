#include "launcher/commands/config/slurm_terms.h"

#include <string.h>

#include "config/base/words.h"
#include "launcher/plan/placement.h"

const struct slurm_term slurm_terms[] = {
    {SLURM_PARTITION, "--partition="}, {SLURM_ACCOUNT, "--account="}, {SLURM_TIME, "--time="}, {0}};

/* Up to three numbers with colons between them, perhaps after a number of days and a dash. */
static bool is_time_limit(const char *text) {
    static const char digits[] = "0123456789";
    if (is_among(text, " unlimited infinite -1 "))
        return true;
    size_t size = strspn(text, digits);
    if (size > 0 && text[size] == '-') {
        text += size + 1;
        if (!*text)
            return true;
    }
    for (int part = 0; part < 3 && (size = strspn(text, digits)) > 0; part++) {
        if (text[size] != ':')
            return !text[size];
        text += size + 1;
    }
    return false;
}

static bool is_name(const char *text) {
    for (const char *next = text; *next; next++)
        if ((unsigned char)*next <= ' ' || strchr("\"'\\#", *next))
            return false;
    return *text != '\0';
}

int slurm_terms_check(const struct settings *settings, struct fault *fault) {
    for (const struct slurm_term *term = slurm_terms; term->option; term++) {
        const char *text = settings_text(settings, term->id);
        if (text && term->id == SLURM_TIME && !is_time_limit(text))
            return fail(fault,
                        "%s is no time limit for sbatch; write MINUTES, HOURS:MINUTES:SECONDS, "
                        "DAYS-HOURS or `unlimited`",
                        settings_cite(settings, term->id).text);
        if (text && !is_name(text))
            return fail(fault, "%s must be a name without blanks, quotes, backslashes or #",
                        settings_cite(settings, term->id).text);
    }
    return 0;
}

/* With spares, cluster.nodes always counts, since the launcher takes those beyond it for spares. */
int slurm_terms_count_nodes(const struct settings *settings, struct fault *fault) {
    bool by_cluster = settings_has_number(settings, CLUSTER_NODES) &&
                      (settings_count(settings, SLURM_SPARES) > 0 ||
                       settings->of[CLUSTER_NODES].layer > settings->of[SLURM_NODES].layer);
    return by_cluster ? placement_count_nodes(settings, fault)
                      : (int)settings_count(settings, SLURM_NODES);
}
