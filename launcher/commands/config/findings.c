#include "launcher/commands/config/findings.h"

#include <stdio.h>
#include <string.h>

#include "launcher/base/support.h"
#include "launcher/commands/config/slurm_terms.h"
#include "launcher/plan/placement.h"

/* What the settings ask for. */
struct demand {
    int nodes, gpus_each;
    bool needs_slurm;
};

static int number_in(const struct finding *finding, enum self_test_field field) {
    return (int)strtol(finding->of[field], NULL, 10);
}

static double gb_per_s(const struct finding *finding, enum self_test_field field) {
    return strtod(finding->of[field], NULL) / 1e9;
}

static bool says(const struct finding *finding, const char *verdict) {
    return strcmp(finding->of[SELF_TEST_VERDICT], verdict) == 0;
}

static bool is_gpu(const struct finding *finding) {
    return starts_with(finding->of[SELF_TEST_DEVICE], "GPU");
}

static int by_place(const void *one, const void *other) {
    const struct finding *left = one, *right = other;
    int order = number_in(left, SELF_TEST_NODE) - number_in(right, SELF_TEST_NODE);
    return order ? order : strverscmp(left->of[SELF_TEST_DEVICE], right->of[SELF_TEST_DEVICE]);
}

void findings_read(struct findings *findings, const char *output) {
    size_t lines = 1;
    for (const char *next = output; *next; next++)
        lines += *next == '\n';
    findings_free(findings);
    findings->text = format_text("%s", output);
    findings->list = allocate(lines, sizeof *findings->list);
    for (char *rest = findings->text; rest && *rest;) {
        char *line = strsep(&rest, "\n"), *fields = strstr(line, SELF_TEST_MARK);
        if (!fields) {
            puts(line);
            continue;
        }
        fields += strlen(SELF_TEST_MARK);
        struct finding *finding = &findings->list[findings->count];
        for (int field = 0; field < SELF_TEST_FIELD_COUNT; field++)
            finding->of[field] = strsep(&fields, "\t");
        findings->count += finding->of[SELF_TEST_FIELD_COUNT - 1] != NULL;
    }
    qsort(findings->list, findings->count, sizeof *findings->list, by_place);
}

void findings_free(struct findings *findings) {
    free(findings->text);
    free(findings->list);
    *findings = (struct findings){0};
}

static void print_device(const char *verdict, const struct finding *finding) {
    const char *detail = finding->of[SELF_TEST_DETAIL];
    printf("%s, on %s's %s: %s", verdict, finding->of[SELF_TEST_HOST],
           finding->of[SELF_TEST_DEVICE], detail);
    if (!says(finding, SELF_TEST_WRONG))
        printf("%s%.1f GB/s", *detail ? ", " : "", gb_per_s(finding, SELF_TEST_PACE));
    if (says(finding, SELF_TEST_SLOW))
        printf(", where the others reach %.1f", gb_per_s(finding, SELF_TEST_USUAL_PACE));
    putchar('\n');
}

size_t findings_print_faults(const struct findings *findings) {
    size_t count = 0;
    for (size_t i = 0; i < findings->count; i++) {
        const struct finding *finding = &findings->list[i];
        if (says(finding, SELF_TEST_WRONG) || says(finding, SELF_TEST_SLOW)) {
            print_device(finding->of[SELF_TEST_VERDICT], finding);
            count++;
        }
    }
    return count;
}

bool findings_need_slurm(const struct settings *settings) {
    return !settings_has(settings, CLUSTER_HOSTS) && !settings_has(settings, CLUSTER_RENDEZVOUS) &&
           (settings->of[SLURM_NODES].layer != LAYER_DEFAULT ||
            settings_count(settings, SLURM_GPUS_PER_NODE) > 0 ||
            settings_count(settings, SLURM_SPARES) > 0 || settings_has(settings, SLURM_PARTITION));
}

static struct demand demand_of(const struct settings *settings) {
    struct fault ignored; /* The launcher has accepted these settings. */
    if (!findings_need_slurm(settings))
        return (struct demand){.nodes = placement_count_nodes(settings, &ignored)};
    return (struct demand){.nodes = slurm_terms_count_nodes(settings, &ignored) +
                                    (int)settings_count(settings, SLURM_SPARES),
                           .gpus_each = (int)settings_count(settings, SLURM_GPUS_PER_NODE),
                           .needs_slurm = true};
}

static void print_demand(struct demand demand) {
    printf("%d node%s", demand.nodes, plural((uint64_t)demand.nodes));
    if (demand.gpus_each > 0)
        printf(" of %d GPU%s", demand.gpus_each, plural((uint64_t)demand.gpus_each));
}

/* Returns whether every node that has reported has used all the GPUs that it should have. */
static bool print_missing_gpus(const struct findings *findings, int wanted) {
    bool complete = true;
    for (size_t first = 0, end = 0; first < findings->count; first = end) {
        const struct finding *list = findings->list;
        int gpus = 0, node = number_in(&list[first], SELF_TEST_NODE);
        for (; end < findings->count && number_in(&list[end], SELF_TEST_NODE) == node; end++)
            gpus += is_gpu(&list[end]);
        if (gpus < wanted)
            printf("NOT CHECKED: %d of the %d GPU%s that %s should have.\n", wanted - gpus, wanted,
                   plural((uint64_t)wanted), list[first].of[SELF_TEST_HOST]);
        complete &= gpus >= wanted;
    }
    return complete;
}

static bool print_gaps(const struct findings *findings, struct demand demand, bool is_elsewhere) {
    int nodes = number_in(findings->list, SELF_TEST_NODES);
    if (is_elsewhere) {
        fputs("NOT CHECKED: the ", stdout);
        print_demand(demand);
        puts(" that the settings ask Slurm for. The test ran outside a Slurm job.");
        return false;
    }
    if (nodes < demand.nodes)
        printf("NOT CHECKED: %d of the %d nodes that the settings ask for. The test ran on %d.\n",
               demand.nodes - nodes, demand.nodes, nodes);
    return print_missing_gpus(findings, demand.gpus_each) && nodes >= demand.nodes;
}

static void print_allocation(const struct settings *settings, struct demand demand,
                             const char *command) {
    printf("To check them all: salloc --nodes=%d --ntasks-per-node=1", demand.nodes);
    if (demand.gpus_each > 0)
        printf(" --gres=gpu:%d", demand.gpus_each);
    int each = demand.gpus_each ? demand.gpus_each : (int)settings_count(settings, LAUNCH_WORKERS);
    if (each > 0)
        printf(" --cpus-per-task=%d", each * (int)settings_count(settings, SLURM_CPUS_PER_GPU));
    for (const struct slurm_term *term = slurm_terms; term->option; term++)
        if (term->id != SLURM_TIME && settings_has(settings, term->id))
            printf(" %s%s", term->option, settings_text(settings, term->id));
    printf(" %s\n", command);
}

int findings_conclude(const struct findings *findings, const struct settings *settings,
                      bool in_slurm_job, const char *command) {
    if (findings->count == 0) {
        puts("NOT CHECKED: which machines and GPUs took part. The job ended well, but its workers' "
             "output is hidden.");
        return 0;
    }
    struct demand demand = demand_of(settings);
    bool is_elsewhere = demand.needs_slurm && !in_slurm_job;
    for (size_t i = 0; i < findings->count; i++) {
        const struct finding *finding = &findings->list[i];
        /* Only a device that the settings describe is called sound. */
        bool counts = !is_elsewhere && (is_gpu(finding) || demand.gpus_each == 0);
        if (says(finding, SELF_TEST_SOUND))
            print_device(counts ? "sound" : "ran", finding);
    }
    size_t slow = findings_print_faults(findings);
    bool complete = print_gaps(findings, demand, is_elsewhere);
    if (!complete && demand.needs_slurm)
        print_allocation(settings, demand, command);
    if (slow > 0)
        puts("Every step waits for the slowest worker, so mend or leave out what is slow.");
    else if (complete)
        puts("The workers start, their sums are right, and a checkpoint comes back whole.");
    return slow > 0 ? EXIT_FAILURE : 0;
}
