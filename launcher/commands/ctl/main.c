/* accel-ctl: looks at a run folder, and steers the job that runs in it. */
#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/base/files.h"
#include "config/base/number.h"
#include "config/base/words.h"
#include "launcher/commands/ctl/ctl.h"
#include "runtime/protocol/run_folder.h"
#include "runtime/store/listing.h"

static const struct command {
    const char *name, *arguments, *help;
    int (*run)(const struct wish *);
} commands[] = {
    {"status", "[DIR] [--watch] [--json|--prometheus]", "What the job and each rank are doing",
     ctl_status},
    {"stacks", "[DIR]", "Every worker's stack", ctl_stacks},
    {"save", "[DIR]", "Save a checkpoint, and go on", ctl_save},
    {"stop", "[DIR]", "Save and stop", ctl_stop},
    {"resize", "N [DIR]", "Go on with N workers", ctl_resize},
    {"checkpoints", "[DIR] [--json]", "List the checkpoints, and verify each", ctl_checkpoints},
    {"rewind", "DIR STEP", "Go back to a checkpoint; set the later ones aside", ctl_rewind},
    {"fork", "DIR STEP NEW", "Begin another run from a checkpoint", ctl_fork},
    {"report", "[DIR [OTHER]] [--html FILE] [--json]", "Loss, time and failures; or compare two",
     ctl_report},
    {"diff", "DIR OTHER [--json]", "Where two runs part, and what differs", ctl_diff},
};

void print_text(const char *text) {
    for (const unsigned char *next = (const unsigned char *)text; *next; next++) {
        bool is_high_control = next[0] == 0xC2 && next[1] >= 0x80 && next[1] < 0xA0;
        next += is_high_control;
        putchar(is_high_control || *next == 0x7f || (*next < ' ' && *next != '\n') ? ' ' : *next);
    }
}

void print_json(json_t *value) {
    json_dumpf(value, stdout, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(8));
    putchar('\n');
    json_decref(value);
}

static int print_help(void) {
    puts("usage: accel-ctl COMMAND [DIR]\n\nDIR is a run folder; without it, the newest "
         "in " RUNS_FOLDER "/.\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        printf("  %s %-*s %s\n", commands[i].name, 44 - (int)strlen(commands[i].name),
               commands[i].arguments, commands[i].help);
    return 0;
}

static bool is_run_folder(const char *folder, struct stat *lock) {
    return stat(path_join(folder, LOCK_FILE).text, lock) == 0 ||
           stat(path_join(folder, CHECKPOINTS_FOLDER).text, lock) == 0;
}

static const char *newest_folder(void) {
    static struct path newest;
    double latest = 0;
    DIR *names = opendir(RUNS_FOLDER);
    for (const struct dirent *name; names && (name = readdir(names));) {
        struct path path = path_join(RUNS_FOLDER, name->d_name);
        struct stat lock;
        double made = *name->d_name != '.' && is_run_folder(path.text, &lock)
                          ? (double)lock.st_mtim.tv_sec + (double)lock.st_mtim.tv_nsec / 1e9
                          : 0;
        newest = made > latest ? path : newest;
        latest = made > latest ? made : latest;
    }
    if (names)
        closedir(names);
    return latest > 0 ? newest.text : NULL;
}

/* For the commands that change or copy a run, whose folder is never guessed. */
static int read_choice(const struct command *command, char **words, struct wish *wish,
                       struct fault *fault) {
    size_t count = 0, wanted = strstr(command->arguments, "NEW") ? 3 : 2;
    while (words[count] && *words[count] && *words[count] != '-')
        count++;
    if (count != wanted || words[count])
        return fail(fault, "usage: accel-ctl %s %s", command->name, command->arguments);
    struct stat found;
    if (!is_run_folder(words[0], &found))
        return fail(fault, "%s is not a run folder", words[0]);
    int64_t step = 0;
    if (number_parse_count(words[1] + (starts_with(words[1], "step-") ? 5 : 0), &step)) {
        *wish =
            (struct wish){.folders = {words[0]}, .step = (uint64_t)step, .new_folder = words[2]};
        return 0;
    }
    struct path named = path_join(path_join(words[0], CHECKPOINTS_FOLDER).text, words[1]);
    bool is_named = is_checkpoint_name(words[1]) && stat(named.text, &found) == 0;
    return fail(fault, "STEP is \"%.80s\", but must be a step's number%s", words[1],
                is_named ? "; no run goes on from a named checkpoint, since it may be from the "
                           "middle of a step"
                         : "");
}

static int read_wish(const struct command *command, char **words, struct wish *wish,
                     struct fault *fault) {
    if (strstr(command->arguments, "STEP"))
        return read_choice(command, words, wish, fault);
    size_t count = 0, most = strstr(command->arguments, "OTHER") ? 2 : 1;
    int64_t number = 0;
    for (; *words; words++) {
        bool allowed = strstr(command->arguments, *words) != NULL;
        if (allowed && strcmp(*words, "--json") == 0)
            wish->json = true;
        else if (allowed && strcmp(*words, "--watch") == 0)
            wish->watch = true;
        else if (allowed && strcmp(*words, "--prometheus") == 0)
            wish->prometheus = true;
        else if (allowed && strcmp(*words, "--html") == 0 && words[1])
            wish->html = *++words;
        else if (*command->arguments == 'N' && !wish->number && number_parse_count(*words, &number))
            wish->number = *words;
        else if (**words != '-' && count < most)
            wish->folders[count++] = *words;
        else
            return fail(fault, "unexpected \"%.80s\"; usage: accel-ctl %s %s", *words,
                        command->name, command->arguments);
    }
    if ((*command->arguments == 'N' && !wish->number) ||
        (starts_with(command->arguments, "DIR OTHER") && count < 2))
        return fail(fault, "usage: accel-ctl %s %s", command->name, command->arguments);
    if (wish->prometheus && (wish->json || wish->watch))
        return fail(fault, "--prometheus cannot be combined with --json or --watch");
    /* Monitoring may be set up before the job has made its folder. */
    if (wish->prometheus && count > 0)
        return 0;
    if (count == 0 && !(wish->folders[0] = newest_folder()))
        return fail(fault, "name a run folder; there is none in " RUNS_FOLDER "/");
    for (struct stat lock; count-- > 0;)
        if (!is_run_folder(wish->folders[count], &lock) && !client_job_runs(wish->folders[count]))
            return fail(fault, "%s is not a run folder", wish->folders[count]);
    return 0;
}

int main(int argc, char **argv) {
    program_name = "accel-ctl";
    for (int i = 1; i < argc; i++)
        if (strcmp(argv[i], "--help") == 0 || strcmp(argv[i], "-h") == 0)
            return print_help();
    if (argc > 1 && strcmp(argv[1], "--version") == 0)
        return puts("accel-ctl " ACCEL_RELEASE) < 0;
    struct suggestion near = {.typed = argc > 1 ? argv[1] : ""};
    for (size_t i = 0; argc > 1 && i < COUNT_OF(commands); i++) {
        suggestion_consider(&near, commands[i].name);
        if (strcmp(argv[1], commands[i].name) != 0)
            continue;
        struct wish wish = {0};
        struct fault fault;
        if (read_wish(&commands[i], argv + 2, &wish, &fault) == 0)
            return commands[i].run(&wish);
        complain("%s", fault.text);
        return EXIT_WRONG_SETTING;
    }
    return refuse_command(&near);
}
