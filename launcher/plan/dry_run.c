#include <stdio.h>
#include <string.h>

#include "launcher/base/support.h"
#include "launcher/plan/plan.h"
#include "launcher/plan/starter.h"

void plan_print_settings(const struct settings *settings) {
    printf("\nSettings, from %s:\n", settings->file ? settings->file : "no file");
    for (enum setting_id id = 0; id < SETTING_COUNT; id++) {
        const struct setting *setting = &settings->of[id];
        bool programs_choice = id >= FIRST_RUNTIME_SETTING && setting->layer == LAYER_DEFAULT;
        if (settings_has(settings, id))
            printf("  %-27s = %-12s (%s%s)\n", setting_table[id].name, setting->value.text,
                   setting->origin, programs_choice ? ", unless the program has its own" : "");
    }
}

static void print_ranks(const struct plan *plan) {
    const struct placement *placement = &plan->placement;
    int port = plan_named_port(plan), nodes = placement->most_nodes;
    int node = placement->node_rank > 0 ? placement->node_rank : 0;
    struct attempt_facts facts = {.port = port,
                                  .link_name = "SOCKET",
                                  .master = nodes > 1 ? placement->rendezvous.host : "127.0.0.1",
                                  .world = nodes * plan->workers,
                                  .first = node * plan->workers,
                                  .machine = node,
                                  .machines = nodes};
    if (nodes > 1)
        printf(
            "\nIt meets the others at %s:%d. Below, all %d are taken to have as many workers, and "
            "this one to be node %d.\n",
            placement->rendezvous.host, placement->rendezvous.port, nodes, node);
    printf("\nEach rank's own variables%s:\n", port ? "" : " (the port is picked at the start)");
    for (int rank = 0; rank < plan->workers; rank++) {
        struct environment own = {0};
        plan_rank_environment(plan, rank, &facts, &own);
        printf("  rank %d:", facts.first + rank);
        for (size_t i = 0; i < own.count; i++)
            printf(" %s", own.list[i].text);
        putchar('\n');
        environment_free(&own);
    }
}

static void print_delegation(const struct plan *plan) {
    struct buffer words = {0}, command = {0};
    starter_command(plan, &words);
    for (size_t at = 0; at < words.size; at += strlen(words.data + at) + 1) {
        buffer_puts(&command, " ");
        buffer_shell_word(&command, words.data + at);
    }
    printf("Each machine's launcher makes its own plan. They are started by:\n %s\n",
           buffer_text(&command));
    plan_print_settings(&plan->request->settings);
    buffer_free(&words);
    buffer_free(&command);
}

void plan_print(const struct plan *plan) {
    if (placement_delegates(&plan->placement)) {
        print_delegation(plan);
        return;
    }
    struct buffer command = {0};
    buffer_shell_word(&command, plan->program->path.text);
    buffer_puts(&command, plan->program->argc > 1 ? " " : "");
    append_command(&command, plan->program->argv + 1, plan->program->argc - 1);
    printf("%d worker%s on %s, with %d GPU%s visible, running:\n  %s\n", plan->workers,
           plural((uint64_t)plan->workers), plan->request->hardware->host, plan->gpus,
           plural((uint64_t)plan->gpus), buffer_text(&command));
    buffer_free(&command);

    plan_print_settings(&plan->request->settings);
    puts("\nVariables added for every rank:");
    for (size_t i = 0; i < plan->shared.count; i++)
        if (strchr(plan->shared.list[i].text, '='))
            printf("  %s (%s)\n", plan->shared.list[i].text, plan->shared.list[i].origin);
    print_ranks(plan);
}
