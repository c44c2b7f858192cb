/* What this machine has. */
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "launcher/commands/config/wizard.h"
#include "launcher/plan/program.h"
#include "launcher/system/mpi/plugin/plugin.h"

void survey_take(struct survey *survey) {
    struct fault ignored;
    hardware_detect(&survey->hardware);
    cards_find(&survey->cards, survey->hardware.visible_devices, false, true, &ignored);
    survey->has_mpi =
        program_is_in_path("mpirun") && access(installed_file(PMIX_PLUGIN).text, F_OK) == 0;
    /* Its commands alone may have come with some other package. */
    survey->has_slurm =
        program_is_in_path("sbatch") &&
        (getenv("SLURM_CONF") || getenv("SLURM_CONF_SERVER") ||
         access("/etc/slurm/slurm.conf", F_OK) == 0 || access("/run/slurm/conf", F_OK) == 0);
}

void survey_print(const struct survey *survey) {
    const struct cards *cards = &survey->cards;
    if (cards->count == 0)
        fputs("no GPU", stdout);
    else
        printf("%d GPU%s", cards->count, plural((uint64_t)cards->count));
    if (cards->count > 0 && cards->list[0].name[0])
        printf(" (%s)", cards->list[0].name);
    printf(", %d core%s, %sMPI, %sSlurm", survey->hardware.cores,
           plural((uint64_t)survey->hardware.cores), survey->has_mpi ? "" : "no ",
           survey->has_slurm ? "" : "no ");
}

static bool bears_on_a_job(const char *name) {
    static const char *const prefixes[] = {
        "ACCEL",         "CUDA",       "CUBLAS",       "NCCL_",     "OMP_",       "OMPI_MCA_",
        "MKL_",          "OPENBLAS_",  "TORCH",        "LD_",       "SLURM_STEP", "SLURM_JOB_ID",
        "SLURM_JOB_NUM", "SLURM_GPUS", "SLURM_NTASKS", "SLURM_CPUS"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (starts_with(name, prefixes[i]))
            return true;
    return false;
}

/* Shown only if it is known to matter, and nothing about it hints at a secret. */
static void print_variable(const char *prefix, const char *name, size_t size, const char *value) {
    static const char *const hints[] = {"TOKEN", "SECRET", "KEY",       "PASS",
                                        "CRED",  "AUTH",   "TRANSPORTS"};
    char *own = format_text("%.*s", (int)size, name);
    bool shown = bears_on_a_job(own) && !starts_with(own, "ACCEL_ENV_") && !strchr(value, '@');
    for (size_t i = 0; i < COUNT_OF(hints); i++)
        shown &= !strcasestr(own, hints[i]);
    printf("  %s%s = %s\n", prefix, own, shown ? value : "(left out)");
    free(own);
}

int config_env(const struct call *call, struct fault *fault) {
    struct utsname system;
    uname(&system);
    survey_take(call->survey);
    printf("accel " ACCEL_RELEASE ", in %s\n%s %s %s\n", installed_file("").text, system.sysname,
           system.release, system.machine);
    survey_print(call->survey);
    puts("\n\nVariables:");
    for (char **entry = environ; *entry; entry++)
        if (bears_on_a_job(*entry) && strchr(*entry, '='))
            print_variable("", *entry, strcspn(*entry, "="), strchr(*entry, '=') + 1);
    struct settings settings;
    /* The fault could quote a line that holds a secret. */
    if (config_resolve(&settings, call->file, fault) < 0)
        puts("\nThe settings are wrong; `accel-config show` says how.");
    printf("\nSettings, from %s:\n", settings.file ? settings.file : "no file");
    for (enum setting_id id = 0; id < SETTING_COUNT; id++)
        if (settings.of[id].layer != LAYER_DEFAULT)
            printf("  %s\n", settings_cite(&settings, id).text);
    for (const struct variable *variable = settings.variables;
         variable && variable < settings.variables + settings.variable_count; variable++)
        print_variable("env.", variable->name, strlen(variable->name),
                       variable->setting.value.text);
    settings_free(&settings);
    return 0;
}
