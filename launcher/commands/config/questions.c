/* The wizard. Enter keeps what is in brackets, so a second run changes only what is answered anew.
 */
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "launcher/commands/config/prompt.h"
#include "launcher/commands/config/wizard.h"
#include "launcher/plan/placement.h"

enum place { HERE, UNDER_SLURM, BY_HOSTS, BY_RENDEZVOUS };

struct interview {
    struct document document;
    const struct survey *survey;
    enum place place;
};

static void forget(struct interview *interview, enum setting_id id) {
    struct fault ignored;
    if (document_get(&interview->document, id))
        printf("  removed %s\n", settings_cite(&interview->document.settings, id).text);
    document_set(&interview->document, setting_table[id].name, NULL, &ignored);
}

static int gpus_here(const struct interview *interview) {
    return hardware_visible_gpus(&interview->survey->hardware, &interview->document.settings);
}

static int check_answer(const struct interview *interview, enum setting_id id,
                        struct fault *fault) {
    static struct cards cards;
    const struct settings *settings = &interview->document.settings;
    int gpus = interview->place == UNDER_SLURM ? (int)settings_count(settings, SLURM_GPUS_PER_NODE)
               : interview->place == HERE      ? gpus_here(interview)
                                               : 0;
    if (id == LAUNCH_GPUS)
        return hardware_find_gpus(&interview->survey->hardware, settings, &cards, fault);
    if (id == LAUNCH_WORKERS && gpus > 0 && settings_count(settings, id) > (uint64_t)gpus)
        return fail(fault, "there can be at most one for each of the %d GPUs", gpus);
    /* The global batch comes next, and may yet make room for it. */
    return id == TRAINING_MICRO_BATCH ? 0 : document_check(&interview->document, fault);
}

/* `offer` is written if the file has no value; `absent` says what having none means, where that is
 * allowed. */
static void ask(struct interview *interview, enum setting_id id, const char *question,
                const char *offer, const char *absent) {
    struct document *document = &interview->document;
    char *before =
        document_get(document, id) ? format_text("%s", document_get(document, id)) : NULL;
    const char *preset = before ? before : offer;
    for (struct fault fault;; printf("  %s\n", fault.text)) {
        const char *answer = prompt_line(question, preset ? preset : absent ? absent : "");
        const char *value = strcmp(answer, "-") == 0 ? NULL : *answer ? answer : preset;
        fault_set(&fault, "This one needs an answer.");
        if ((value || absent) &&
            ((before && !*answer) ||
             document_set(document, setting_table[id].name, value, &fault) == 0) &&
            check_answer(interview, id, &fault) == 0)
            break;
        if (*answer)
            document_set(document, setting_table[id].name, before, &(struct fault){""});
    }
    free(before);
}

static enum place place_so_far(const struct interview *interview) {
    const struct document *document = &interview->document;
    if (document_get(document, CLUSTER_HOSTS))
        return BY_HOSTS;
    if (document_get(document, CLUSTER_RENDEZVOUS))
        return BY_RENDEZVOUS;
    bool login_node =
        !document->exists && interview->survey->has_slurm && interview->survey->cards.count == 0;
    return document_get(document, SLURM_NODES) || login_node ? UNDER_SLURM : HERE;
}

static void ask_where(struct interview *interview) {
    static const char *const places[] = {"On this machine", "Under Slurm",
                                         "On hosts that ssh reaches, through mpirun",
                                         "On several machines, started by hand", NULL};
    static const enum setting_id of_places[] = {
        SLURM_NODES,   SLURM_GPUS_PER_NODE, CLUSTER_HOSTS,  CLUSTER_RENDEZVOUS,
        CLUSTER_NODES, CLUSTER_NODE_RANK,   LAUNCH_WORKERS, LAUNCH_GPUS};
    enum place before = place_so_far(interview);
    interview->place = (enum place)prompt_choose("Where will jobs run?", places, (int)before);
    for (size_t i = 0; interview->place != before && i < COUNT_OF(of_places); i++)
        if (of_places[i] != CLUSTER_NODES || interview->place != UNDER_SLURM)
            forget(interview, of_places[i]);
    if (interview->place == UNDER_SLURM) {
        ask(interview, SLURM_NODES, "How many nodes?", "1", NULL);
        ask(interview, SLURM_GPUS_PER_NODE, "How many GPUs on each?", "0", NULL);
    } else if (interview->place == BY_HOSTS) {
        if (!interview->survey->has_mpi)
            puts("  This needs Open MPI, which was not found.");
        ask(interview, CLUSTER_HOSTS, "Which hosts? (such as a,b[1-4])", NULL, NULL);
    } else if (interview->place == BY_RENDEZVOUS) {
        char *here = format_text("%s:29500", interview->survey->hardware.host);
        ask(interview, CLUSTER_NODES, "How many machines? (N or MIN:MAX)", "2", NULL);
        ask(interview, CLUSTER_RENDEZVOUS, "Where do they meet? (HOST:PORT)", here, NULL);
        free(here);
    }
}

static int gpus_each(const struct interview *interview) {
    if (interview->place == UNDER_SLURM)
        return (int)settings_count(&interview->document.settings, SLURM_GPUS_PER_NODE);
    return gpus_here(interview);
}

static void ask_what(struct interview *interview) {
    if (interview->place == HERE && interview->survey->cards.count > 0)
        ask(interview, LAUNCH_GPUS, "Which GPUs? (all, none, or a list such as 0,1)", "all", NULL);
    char cores[16];
    snprintf(cores, sizeof cores, "%d",
             (int)min_u64((uint64_t)interview->survey->hardware.cores, 8));
    if (gpus_each(interview) > 0 || interview->place != HERE)
        ask(interview, LAUNCH_WORKERS, "Workers on each machine? (auto is one per GPU)", "auto",
            NULL);
    else
        ask(interview, LAUNCH_WORKERS, "How many workers?", cores, NULL);
    puts("The rest is for programs that use accel's runtime. A dash removes an answer.");
    ask(interview, TRAINING_MICRO_BATCH, "Samples in one forward pass?", NULL, "the program's own");
    if (!document_get(&interview->document, TRAINING_ACCUMULATION_STEPS))
        ask(interview, TRAINING_GLOBAL_BATCH, "Samples in one step, over all workers?", NULL,
            "the program's own");
    ask(interview, CHECKPOINT_EVERY_TIME, "Time between checkpoints?", NULL, "10m");
}

static void ask_about_slurm(struct interview *interview) {
    ask(interview, LAUNCH_RUN_DIR, "Run folder? (every job that names it resumes it)", NULL,
        "a new one for each script");
    ask(interview, SLURM_PARTITION, "Partition?", NULL, "the cluster's default");
    ask(interview, SLURM_ACCOUNT, "Account?", NULL, "your default");
    ask(interview, SLURM_TIME, "Time limit? (such as 4:00:00, or 2-0 for two days)", NULL,
        "the partition's");
    ask(interview, SLURM_CPUS_PER_GPU,
        gpus_each(interview) > 0 ? "CPUs for each GPU?" : "CPUs for each worker?", NULL, "1");
}

static uint64_t count_nodes(const struct interview *interview) {
    const struct settings *settings = &interview->document.settings;
    if (interview->place == UNDER_SLURM)
        return settings_count(settings, SLURM_NODES);
    return (uint64_t)placement_count_nodes(settings, &(struct fault){""});
}

static void print_plan(const struct interview *interview) {
    const struct settings *settings = &interview->document.settings;
    uint64_t nodes = count_nodes(interview), gpus = (uint64_t)gpus_each(interview);
    uint64_t each = settings_count(settings, LAUNCH_WORKERS);
    if (each == 0 && interview->place != HERE && interview->place != UNDER_SLURM) {
        printf("\n%" PRIu64 " node%s, with a worker for each GPU, or one where there is none\n",
               nodes, plural(nodes));
        return;
    }
    each = each > 0 ? each : max_u64(gpus, 1);
    uint64_t workers = max_u64(nodes * each, 1),
             micro_batch = settings_count(settings, TRAINING_MICRO_BATCH);
    printf("\n%" PRIu64 " node%s x %" PRIu64 " %s = %" PRIu64 " worker%s", nodes, plural(nodes),
           each,
           gpus > 0                         ? (each == 1 ? "GPU" : "GPUs")
           : interview->place > UNDER_SLURM ? "each"
                                            : "on the CPU",
           workers, plural(workers));
    uint64_t all = micro_batch > 0
                       ? divide_up(settings_count(settings, TRAINING_GLOBAL_BATCH), micro_batch)
                       : 0;
    if (document_get(&interview->document, TRAINING_ACCUMULATION_STEPS) &&
        !document_get(&interview->document, TRAINING_REFERENCE_WORKERS))
        all = workers * settings_count(settings, TRAINING_ACCUMULATION_STEPS);
    if (all > 0 && all % workers == 0)
        printf(", %" PRIu64 " micro-batch%s each per step", all / workers,
               all == workers ? "" : "es");
    else if (all > 0)
        printf(", %" PRIu64 " or %" PRIu64 " micro-batches each per step, so some will wait",
               all / workers, all / workers + 1);
    putchar('\n');
}

/* Piped answers are matched to the questions by their order alone, so a script would be thrown off
 * by any new question. It reaches those about Slurm through a further choice in the last menu. */
static bool conclude(struct interview *interview) {
    enum { YES, NO, MORE };
    bool has_more = interview->place == UNDER_SLURM;
    int choice = has_more && isatty(STDIN_FILENO) ? MORE : YES;
    do {
        if (choice == MORE) {
            ask_about_slurm(interview);
            has_more = false;
        }
        print_plan(interview);
        const char *more = "First set the run folder, partition, account, time limit and CPUs";
        choice = prompt_choose("Write it?",
                               (const char *[]){"Yes", "No", has_more ? more : NULL, NULL}, YES);
    } while (choice == MORE);
    return choice == YES;
}

int config_ask(const struct call *call, struct fault *fault) {
    struct interview interview = {.survey = call->survey};
    struct document *document = &interview.document;
    int result =
        document_open(document, call->file, fault) < 0 ? -1 : document_check(document, fault);
    if (result == 0) {
        survey_take(call->survey);
        fputs("This machine has ", stdout);
        survey_print(call->survey);
        printf(".\nThe answers go to %s. Enter keeps what is in brackets.\n\n",
               document->path.text);
        ask_where(&interview);
        ask_what(&interview);
        result = conclude(&interview) ? document_save(document, fault) : EXIT_FAILURE;
    }
    if (result == 0) {
        struct buffer flag = {0};
        if (call->file) {
            buffer_puts(&flag, " -c ");
            buffer_shell_word(&flag, call->file);
        }
        if (interview.place == UNDER_SLURM)
            printf("Wrote %s. Next: accel-config%s sbatch PROGRAM | sbatch\n", document->path.text,
                   buffer_text(&flag));
        else
            printf("Wrote %s. Next: accel-config%s test\n", document->path.text,
                   buffer_text(&flag));
        buffer_free(&flag);
    }
    document_free(document);
    return result;
}
