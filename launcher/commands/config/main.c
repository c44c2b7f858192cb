/* accel-config: writes and inspects accel-launch's configuration. */
#include <stdio.h>
#include <string.h>

#include "launcher/commands/config/wizard.h"

static const struct command {
    const char *name, *arguments, *help;
    int least, most; /* words */
    int (*run)(const struct call *, struct fault *);
} commands[] = {
    {"", "", "Ask a few questions, and write the file", 0, 0, config_ask},
    {"default", "", "Write a file with every setting as a comment", 0, 0, config_default},
    {"show", "", "Each value, and where it comes from", 0, 0, config_show},
    {"check", "[FILE]", "Check a file", 0, 1, config_check},
    {"set", "KEY VALUE", "Change one setting, such as training.seed", 2, 2, config_set},
    {"unset", "KEY", "Remove one", 1, 1, config_unset},
    {"import", "[YAML]", "Take over Accelerate's default_config.yaml", 0, 1, config_import},
    {"sbatch", "[--OPTION=VALUE...] PROGRAM [ARGS...]", "Print a Slurm batch script", 1, INT32_MAX,
     config_sbatch},
    {"env", "", "Describe this machine for a bug report", 0, 0, config_env},
    {"test", "[OPTIONS]", "Run a short job that checks the workers", 0, INT32_MAX, config_test},
};

static int print_help(void) {
    puts("usage: accel-config [-c FILE] [COMMAND]\n\nWithout -c, the file is the one that "
         "accel-launch would read, or else your own in ~/.config/accel.\n");
    for (size_t i = 0; i < COUNT_OF(commands); i++)
        printf("  %s %-*s %s\n", commands[i].name, 44 - (int)strlen(commands[i].name),
               commands[i].arguments, commands[i].help);
    return 0;
}

/* Returns how many words it takes. */
static int take_file(char **words, struct call *call) {
    if (*words && starts_with(*words, "--config=")) {
        call->file = strchr(*words, '=') + 1;
        return 1;
    }
    if (!*words || !words[1] || (strcmp(*words, "-c") != 0 && strcmp(*words, "--config") != 0))
        return 0;
    call->file = words[1];
    return 2;
}

static int carry_out(const struct command *command, struct call call) {
    static struct survey survey;
    struct fault fault;
    call.words += take_file(call.words, &call);
    /* After a program's name, -c is the program's. */
    while (call.words[call.count] && (command->most > 2 || call.count < command->least ||
                                      !take_file(call.words + call.count, &call)))
        call.count++;
    char **rest = call.words + call.count;
    call.survey = &survey;
    int status =
        call.count < command->least || call.count > command->most || rest[take_file(rest, &call)]
            ? fail(&fault, "usage: accel-config [-c FILE] %s %s", command->name, command->arguments)
            : command->run(&call, &fault);
    if (status < 0)
        complain("%s", fault.text);
    return status < 0 ? EXIT_WRONG_SETTING : status;
}

int main(int argc, char **argv) {
    program_name = "accel-config";
    struct call call = {.words = argv + (argc > 0)};
    call.words += take_file(call.words, &call);
    struct suggestion near = {.typed = *call.words ? *call.words++ : ""};
    if (strcmp(near.typed, "--help") == 0 || strcmp(near.typed, "-h") == 0 ||
        (*call.words && strcmp(*call.words, "--help") == 0))
        return print_help();
    if (strcmp(near.typed, "--version") == 0)
        return puts("accel-config " ACCEL_RELEASE) < 0;
    for (size_t i = 0; i < COUNT_OF(commands); i++) {
        if (strcmp(near.typed, commands[i].name) == 0)
            return carry_out(&commands[i], call);
        if (i > 0)
            suggestion_consider(&near, commands[i].name);
    }
    return refuse_command(&near);
}
