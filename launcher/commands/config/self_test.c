/* `accel-config test`: runs a short job twice, on every machine that it can reach. The user's
 * settings say where it runs, and the flags here say what. */
#include <errno.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "config/sources.h"
#include "launcher/base/command_line.h"
#include "launcher/commands/config/findings.h"
#include "launcher/commands/config/wizard.h"
#include "launcher/plan/placement.h"
#include "runtime/protocol/run_folder.h"

enum { LONGEST_OUTPUT = 256 << 20 };

struct trial {
    const struct call *call;
    struct path launcher, worker;
    struct hardware hardware;
    struct request request; /* of the user's flags and settings alone */
    char **request_words;
    struct slurm slurm;
    char folder[32];
    struct findings findings;
};

static void add_users_words(struct command_line *line, const struct call *call) {
    if (call->file)
        add_words(line, "-c", call->file);
    for (int i = 0; i < call->count; i++)
        add_words(line, call->words[i]);
}

static int read_settings(struct trial *trial, struct fault *fault) {
    struct command_line line = {0};
    add_words(&line, trial->launcher.text);
    add_users_words(&line, trial->call);
    add_words(&line, trial->worker.text);
    trial->request_words = (char **)line.words;
    hardware_detect(&trial->hardware);
    struct request *request = &trial->request;
    /* The launcher reads them again, and gives any warning itself. */
    struct fault warning;
    if (request_parse(request, line.count, trial->request_words, &trial->hardware, fault) < 0 ||
        sources_read(&request->settings, request->config_file, &warning, fault) < 0)
        return -1;
    return slurm_detect(&trial->slurm, fault);
}

static bool is_placed_by_hand(const struct settings *settings) {
    return settings_has(settings, CLUSTER_HOSTS) || settings_has(settings, CLUSTER_RENDEZVOUS) ||
           settings_has_number(settings, CLUSTER_NODE_RANK);
}

/* The shell of salloc runs where salloc was typed, and a launcher calls srun only for several
 * nodes. Slurm sets SLURMD_NODENAME for whatever it starts on a node. */
static void add_way_to_lone_node(struct command_line *line, const struct trial *trial) {
    const char *cpus = getenv("SLURM_CPUS_PER_TASK");
    const struct settings *settings = &trial->request.settings;
    bool is_lone =
        trial->slurm.job_nodes == 1 || (settings->of[CLUSTER_NODES].layer == LAYER_FLAG &&
                                        strcmp(settings_text(settings, CLUSTER_NODES), "1") == 0);
    if (!trial->slurm.in_job || trial->slurm.in_step || !is_lone || is_placed_by_hand(settings) ||
        !getenv("SLURM_JOB_NODELIST") || getenv("SLURMD_NODENAME"))
        return;
    add_words(line, "srun", "--mpi=none", "--nodes=1", "--ntasks=1");
    if (cpus)
        add_words(line, "--cpus-per-task", cpus);
}

/* A file's count would leave an allocation's spares out, and refuse a smaller one. The findings are
 * compared with that count afterwards. */
static bool takes_what_there_is(const struct trial *trial) {
    const struct settings *settings = &trial->request.settings;
    return (trial->slurm.in_job || findings_need_slurm(settings)) && !is_placed_by_hand(settings) &&
           settings_has_number(settings, CLUSTER_NODES) &&
           settings->of[CLUSTER_NODES].layer < LAYER_FLAG;
}

static struct command_line compose(const struct trial *trial, const char *steps) {
    const struct settings *settings = &trial->request.settings;
    struct command_line line = {0};
    add_way_to_lone_node(&line, trial);
    add_words(&line, trial->launcher.text);
    add_users_words(&line, trial->call);
    if (takes_what_there_is(trial))
        add_words(&line, "--nodes=auto");
    command_line_make_harmless(&line, settings);
    add_words(&line, "--run-dir", trial->folder, "--set=checkpoint.resume=auto",
              "--set=training.micro_batch=1", "--set=training.global_batch=1024",
              "--set=training.last_window=keep", "--set=training.clip_norm=off",
              "--set=training.loss_scale=off", "--set=training.reduction=exact",
              "--set=training.shard=off", "--set=training.skip_steps=off", steps,
              trial->worker.text);
    return line;
}

/* The workers report on stdout, which arrives even from machines that do not share our folder. */
static int run_job(struct trial *trial, const char *steps, struct fault *fault) {
    int output = memfd_create("accel-test", MFD_CLOEXEC);
    if (output < 0)
        return fail(fault, "cannot make a file for the test's output: %s", strerror(errno));
    struct command_line line = compose(trial, steps);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    pid_t pid = 0;
    int status = 0, error = posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    if (!error)
        error = posix_spawnp(&pid, *line.words, &actions, NULL, (char **)line.words, environ);
    if (error)
        fault_set(fault, "cannot run %s: %s", *line.words, strerror(error));
    else
        waitpid(pid, &status, 0);
    posix_spawn_file_actions_destroy(&actions);
    free((void *)line.words);
    struct buffer text = {0};
    if (lseek(output, 0, SEEK_SET) == 0)
        file_read_rest(output, LONGEST_OUTPUT, &text);
    close_fd(&output);
    findings_read(&trial->findings, buffer_text(&text));
    buffer_free(&text);
    return error ? -1 : WIFEXITED(status) ? WEXITSTATUS(status) : EXIT_FAILURE;
}

static int conclude(const struct trial *trial) {
    struct command_line line = {0};
    add_words(&line, "accel-config", "test");
    add_users_words(&line, trial->call);
    struct buffer command = {0};
    append_command(&command, (char *const *)line.words, line.count);
    int status = findings_conclude(&trial->findings, &trial->request.settings, trial->slurm.in_job,
                                   buffer_text(&command));
    buffer_free(&command);
    free((void *)line.words);
    return status;
}

static int run_twice(struct trial *trial, struct fault *fault) {
    /* Here rather than in /tmp, since this is the disk that a run would use. */
    if (!mkdtemp(trial->folder))
        return fail(fault, "cannot make a folder here: %s", strerror(errno));
    setenv("ACCEL_SCHEDULER_KIND", "constant", 1);
    int status = run_job(trial, "--set=training.steps=2", fault);
    /* Not after --dry-run or --help. */
    bool has_run = trial->findings.count > 0 || run_folder_has_checkpoint(trial->folder);
    if (status == 0 && has_run)
        status = run_job(trial, "--set=training.steps=4", fault);
    if (status != 0)
        findings_print_faults(&trial->findings);
    fflush(stdout);
    if (status == 0 || rmdir(trial->folder) == 0)
        folder_remove(trial->folder);
    else
        complain("the test failed; its records are in %s", trial->folder);
    return status == 0 && has_run ? conclude(trial) : status;
}

int config_test(const struct call *call, struct fault *fault) {
    struct trial trial = {.call = call,
                          .launcher = installed_file("bin/accel-launch"),
                          .worker = installed_file("libexec/accel/accel-self-test"),
                          .folder = "accel-test-XXXXXX"};
    int status = read_settings(&trial, fault) < 0 ? -1 : run_twice(&trial, fault);
    findings_free(&trial.findings);
    request_free(&trial.request);
    free((void *)trial.request_words);
    return status;
}
