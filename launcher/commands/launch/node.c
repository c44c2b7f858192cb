#include "launcher/commands/launch/node.h"

#include <fcntl.h>
#include <inttypes.h>
#include <sodium.h>
#include <string.h>
#include <unistd.h>

#include "launcher/commands/launch/abandonment.h"
#include "launcher/commands/launch/lookout.h"
#include "launcher/commands/launch/uplink.h"
#include "launcher/coordinator/allocation.h"
#include "launcher/coordinator/coordinator.h"
#include "launcher/policy/follower.h"
#include "launcher/protocol/joining.h"
#include "launcher/report/report.h"

struct node {
    struct node_setup setup;
    struct console *console;
    struct join join;
    struct follower follower;
    struct queue reports, commands;
    struct agent *agent;
    struct coordinator *coordinator; /* or NULL */
    struct uplink *uplink;           /* NULL on one machine, as is the next */
    struct lookout *lookout;
    struct path folder;        /* as this machine knows it; or empty */
    bool has_lost_coordinator; /* and has found no other since */
    bool has_no_console;
    struct abandonment abandonment;
};

static int64_t now_of(const struct node *node) {
    return services_now(node->setup.services);
}

static void send_report(struct node *node, const struct message *report) {
    if (node->coordinator)
        coordinator_report(node->coordinator, report);
    else
        uplink_send(node->uplink, report);
}

static void open_coordinator(struct node *node, struct coordinator_setup setup) {
    setup.services = node->setup.services;
    setup.plan = node->setup.plan;
    setup.hooks = node->setup.hooks;
    setup.commands = &node->commands;
    follower_introduce(&node->follower, &node->join.applicant);
    setup.self = node->join;
    setup.token = node->setup.role->token.data;
    setup.token_source = node->setup.role->token_source;
    node->coordinator = coordinator_open(setup);
}

static void say_trouble(const struct node *node, const char *before, const char *after) {
    struct buffer trouble = {0};
    uplink_describe_trouble(node->uplink, &trouble);
    console_say(node->console, "%s %s%s", before, buffer_text(&trouble), after);
    buffer_free(&trouble);
}

static void abandon(struct node *node) {
    const struct follower *follower = &node->follower;
    node->abandonment = (struct abandonment){
        .plan = node->setup.plan,
        .was_stopped = follower->stop_signal != 0,
        .folder_fd = follower->shares_folder ? lookout_lend_folder(node->lookout) : -1};
    /* A coordinator that has only just been deposed has yet to look, but knows of a successor. */
    if (!follower->shares_folder || node->abandonment.folder_fd >= 0)
        abandonment_begin(&node->abandonment, node->setup.services->errands);
}

static void end(struct node *node, int status) {
    const struct follower *follower = &node->follower;
    const struct plan *plan = node->setup.plan;
    if (follower->ending == END_REFUSED)
        say_trouble(node, "cannot join at", "");
    else if (follower->ending == END_TIMEOUT)
        say_trouble(node, "giving up on node 0 at", ", and cluster.join_timeout has passed");
    else if (follower->ending == END_STOPPED && node->has_lost_coordinator &&
             follower->shares_folder)
        console_say(node->console, "with no node 0 to pass the stop on, it holds for this machine "
                                   "alone; `accel-ctl stop` ends the others");
    else if (follower->ending == END_STALLED)
        console_say(node->console,
                    "cannot take over as node 0: the run folder does not answer, and "
                    "cluster.join_timeout has passed");
    else if (follower->ending == END_OVERTAKEN && follower->lease.state == LEASE_ENDED)
        console_say(node->console, "the job has ended, with status %d, without %s",
                    follower->lease.status, node->join.applicant.host);
    else if (follower->ending == END_OVERTAKEN)
        console_say(node->console, "another job has taken the run folder %s", node->folder.text);
    uplink_hang_up(node->uplink);
    if (node->agent)
        agent_conclude(node->agent, status);
    if ((node->has_lost_coordinator || follower->ending != END_STOPPED) &&
        allocation_is_spread(plan) && follower->ending != END_VERDICT &&
        follower->ending != END_OVERTAKEN)
        abandon(node);
    node->setup.on_end(node->setup.context, status, follower->stop_signal || node->has_no_console);
}

static void say_loss(const struct node *node, const struct output *output) {
    const char *host = node->join.applicant.host;
    struct buffer how = {0};
    report_loss((enum loss)output->code, output->ns, &how);
    if (output->code == LOST_OFFICE)
        console_say(node->console, "%s is no longer node 0%s", host,
                    node->follower.running ? "; stopping its workers" : "");
    else
        console_say(node->console, "%s has lost node 0 (%s): %s%s", host,
                    uplink_master(node->uplink), buffer_text(&how),
                    node->follower.running ? "; stopping its workers" : "");
    buffer_free(&how);
}

/* `cause` is the message that the follower has been given, if it was one. */
static void carry_out(struct node *node, const struct output *output, const struct message *cause) {
    const struct follower *follower = &node->follower;
    struct message message = {.attempt = cause ? cause->attempt : follower->part.attempt};
    switch (output->kind) {
    case OUTPUT_EVENT:
        message.kind = REPORT_EVENT;
        message.body.event = output->event;
        send_report(node, &message);
        break;
    case OUTPUT_ACTION:
        message = (struct message){.kind = COMMAND_ACTION,
                                   .attempt = follower->part.attempt,
                                   .body.action = output->action};
        agent_command(node->agent, cause && cause->kind == COMMAND_ACTION ? cause : &message);
        break;
    case OUTPUT_PING:
    case OUTPUT_CAN_SUCCEED:
        message.kind = output->kind == OUTPUT_PING ? MESSAGE_PING : REPORT_CAN_SUCCEED;
        send_report(node, &message);
        break;
    case OUTPUT_LOST:
        node->has_lost_coordinator = true;
        uplink_hang_up(node->uplink);
        say_loss(node, output);
        break;
    case OUTPUT_DIAL:
        follower_introduce(follower, &node->join.applicant);
        uplink_dial(node->uplink, follower->has_joined || follower->shares_folder);
        break;
    case OUTPUT_REDIRECT:
        uplink_redirect(node->uplink, &follower->lease.coordinator, output->code);
        break;
    case OUTPUT_WAITING:
        say_trouble(node, "waiting for node 0 at",
                    follower->shares_folder ? "; it is replaced if its lease goes stale" : "");
        break;
    case OUTPUT_READ_LEASE:
        if (node->lookout)
            lookout_read(node->lookout, node->folder.text, follower->state == FOLLOWING);
        break;
    case OUTPUT_CLAIM:
        uplink_hang_up(node->uplink);
        lookout_claim(node->lookout, &follower->lease, uplink_own_address(node->uplink));
        break;
    case OUTPUT_EXIT:
        end(node, output->code);
        break;
    }
}

static void follow(struct node *node, struct input input, const struct message *cause) {
    follower_handle(&node->follower, input, now_of(node));
    for (struct output output; follower_next(&node->follower, &output);)
        carry_out(node, &output, cause);
}

static void lose(void *node, enum loss how) {
    follow(node, (struct input){.kind = INPUT_LOST, .code = (int)how}, NULL);
}

static void take_report(struct node *node, const struct message *report) {
    const struct event *event = &report->body.event;
    bool is_led = node->follower.state == FOLLOWING;
    if (report->kind == REPORT_EVENT && event->kind == EVENT_RESCUED && event->code && !is_led &&
        node->follower.part.first_rank > 0)
        console_say(node->console, "left step %" PRIu64 " aside in %s, for the next start",
                    event->step, node->folder.text);
    if (report->kind == REPORT_EVENT)
        follow(node, (struct input){.kind = INPUT_EVENT, .event = *event}, report);
    else if (is_led || node->coordinator)
        send_report(node, report);
    else if (report->kind == REPORT_SAY)
        console_say(node->console, "%s", report->data + strlen(report->data) + 1);
}

static void take_start(struct node *node, struct message command) {
    struct start *start = &command.body.start;
    int locks[2] = {-1, -1};
    if (node->coordinator)
        coordinator_get_locks(node->coordinator, locks);
    else
        uplink_complete_start(node->uplink, start);
    agent_lend_locks(node->agent, locks);
    if (!agent_command(node->agent, &command)) {
        lose(node, LOST_SENSELESS);
        return;
    }
    node->console->may_drop |= node->has_no_console;
    follow(node,
           (struct input){.kind = INPUT_START,
                          .part = {command.attempt, start->world, start->first_rank, start->workers,
                                   start->place}},
           NULL);
}

static void take_verdict(struct node *node, struct verdict verdict) {
    const struct plan *plan = node->setup.plan;
    struct buffer words = {0};
    if (!node->coordinator && !placement_shares_console(&plan->placement) &&
        node->follower.has_place)
        report_verdict(plan, &verdict, node->folder.text, &words);
    if (words.size > 0)
        console_say(node->console, "%s", words.data);
    buffer_free(&words);
    follow(node, (struct input){.kind = INPUT_VERDICT, .code = verdict.status}, NULL);
}

static void take_folder(struct node *node, const struct message *command) {
    /* A folder that is named here need not be the coordinator's, unless that has been moved. */
    if (!settings_has(&node->setup.plan->request->settings, LAUNCH_RUN_DIR))
        snprintf(node->folder.text, sizeof node->folder.text, "%s", command->data);
    follow(node, (struct input){.kind = INPUT_FOLDER}, NULL);
}

/* Slurm takes a megabyte of output for an srun that has gone, and then blocks for ever. */
static void mute(struct node *node) {
    int null = open("/dev/null", O_WRONLY | O_CLOEXEC);
    dup2(null, STDOUT_FILENO);
    dup2(null, STDERR_FILENO);
    close_fd(&null);
    node->has_no_console = node->console->may_drop = true;
    agent_on_drained(node->agent);
}

static void leave_office(struct node *node) {
    agent_lend_locks(node->agent, (int[]){-1, -1});
    coordinator_close(node->coordinator);
    node->coordinator = NULL;
    lose(node, LOST_OFFICE);
}

static void take_command(struct node *node, const struct message *command) {
    const struct follower *follower = &node->follower;
    follower_hear(&node->follower, now_of(node));
    node->has_lost_coordinator &= command->kind != COMMAND_ACCEPTED;
    if (command->kind == COMMAND_VERDICT)
        take_verdict(node, command->body.verdict);
    else if (command->kind == COMMAND_SAY)
        console_say(node->console, "%s", command->data);
    else if (command->kind == COMMAND_ACCEPTED)
        follow(node,
               (struct input){.kind = INPUT_ACCEPTED,
                              .code = node->coordinator != NULL,
                              .lease = &(struct lease){.term = command->body.office.term,
                                                       .instance = command->body.office.instance}},
               NULL);
    if (!node->agent || follower->state != FOLLOWING)
        return;
    if (command->kind == COMMAND_FOLDER && command->body.able)
        take_folder(node, command);
    if (command->kind == COMMAND_START)
        take_start(node, *command);
    else if (command->kind == COMMAND_SPARE)
        follow(node, (struct input){.kind = INPUT_SPARE}, NULL);
    else if (command->kind == COMMAND_MUTE)
        mute(node);
    else if (command->kind == COMMAND_DEPOSED && node->coordinator)
        leave_office(node);
    else if (command->kind != COMMAND_ACTION)
        agent_command(node->agent, command);
    else if (follower->running && command->attempt == follower->part.attempt)
        follow(node, (struct input){.kind = INPUT_ACTION, .action = command->body.action}, command);
}

void node_deliver(struct node *node) {
    for (struct message message;;) {
        if (queue_pop(&node->commands, &message))
            take_command(node, &message);
        else if (queue_pop(&node->reports, &message))
            take_report(node, &message);
        else
            return;
    }
}

static void on_rejected(void *context) {
    struct node *node = context;
    if (node->coordinator)
        coordinator_give_up(node->coordinator, EXIT_WRONG_SETTING);
    else
        follow(node, (struct input){.kind = INPUT_VERDICT, .code = EXIT_WRONG_SETTING}, NULL);
}

/* A coordinator dials only to find out whether it has a rival, and any answer says that it has. */
static void on_command(void *context, const struct message *command) {
    struct node *node = context;
    if (!node->coordinator || command->kind == COMMAND_SAY) {
        take_command(node, command);
        return;
    }
    uplink_hang_up(node->uplink);
    on_rejected(node);
}

static void on_refused(void *node) {
    follow(node, (struct input){.kind = INPUT_REFUSED}, NULL);
}

static void on_lease(void *node, const struct lease *lease) {
    follow(node, (struct input){.kind = INPUT_LEASE, .lease = lease}, NULL);
}

static void on_claim(void *context, const struct claim *claim) {
    struct node *node = context;
    if (claim->result == OFFICE_HELD) {
        follow(node, (struct input){.kind = INPUT_OUTBID}, NULL);
    } else if (claim->result < 0) {
        console_say(node->console, "cannot take over as node 0: %s", claim->fault.text);
        follow(node, (struct input){.kind = INPUT_OUTBID, .code = true}, NULL);
    } else if (node->follower.state == CLAIMING) {
        claim->office->lease.legacy = follower_legacy(&node->follower);
        open_coordinator(node, (struct coordinator_setup){.office = claim->office,
                                                          .listener_fd = claim->listener_fd,
                                                          .is_successor = true});
    } else { /* A stop has come meanwhile, and the lease is left to go stale. */
        office_release(claim->office, node->console);
        close(claim->listener_fd);
    }
}

static void begin_following(struct node *node) {
    const struct plan *plan = node->setup.plan;
    const struct settings *settings = &plan->request->settings;
    const struct placement *placement = &plan->placement;
    struct role *role = node->setup.role;
    struct follower_policy policy = {.job = join_identity(plan),
                                     .is_elastic = placement->least_nodes < placement->most_nodes,
                                     .is_closed = placement->starter != STARTED_BY_HAND,
                                     .may_succeed = placement_can_replace_node_0(placement),
                                     .grace_ns = settings_ns(settings, SUPERVISOR_GRACE),
                                     .peer_timeout_ns = settings_ns(settings, CLUSTER_PEER_TIMEOUT),
                                     .join_timeout_ns =
                                         settings_ns(settings, CLUSTER_JOIN_TIMEOUT)};
    follower_begin(&node->follower, policy, role->held.term > 0 ? &role->held : NULL, now_of(node));
    if (role->targets.size == 0)
        return;
    randombytes_buf(&node->join.applicant.id, sizeof node->join.applicant.id);
    node->uplink = uplink_open(
        (struct uplink_setup){.services = node->setup.services,
                              .plan = plan,
                              .calls = {on_command, lose, on_refused, on_rejected, node},
                              .join = &node->join,
                              .token = role->token.data,
                              .token_source = role->token_source,
                              .targets = role->targets});
    role->targets = (struct buffer){0};
    if (policy.may_succeed)
        node->lookout = lookout_open(node->setup.services, plan,
                                     (struct lookout_calls){on_lease, on_claim, node});
}

struct node *node_open(struct node_setup setup, const struct fault *refusal) {
    struct node *node = allocate(1, sizeof *node);
    struct role *role = setup.role;
    struct fault fault;
    node->setup = setup;
    node->console = setup.services->console;
    node->join = join_describe(setup.plan);
    begin_following(node);
    if (!refusal)
        node->agent = agent_open((struct agent_setup){.services = setup.services,
                                                      .plan = setup.plan,
                                                      .hooks = setup.hooks,
                                                      .inheritance = setup.inheritance,
                                                      .reports = &node->reports,
                                                      .read_signals = setup.read_signals,
                                                      .context = setup.context},
                                 &fault);
    if (!node->agent)
        console_say(node->console, "%s", refusal ? refusal->text : fault.text);
    /* Otherwise the others would wait for it, in a console where nothing more is said. */
    bool tells_others = role->listener_fd >= 0 && placement_shares_console(&setup.plan->placement);
    if (!node->agent && !tells_others) {
        on_rejected(node);
        return node;
    }
    node->folder = role->folder;
    if (role->office)
        open_coordinator(node, (struct coordinator_setup){.office = role->office,
                                                          .listener_fd = role->listener_fd,
                                                          .refuses_all = !node->agent});
    else if (node->folder.text[0])
        follow(node, (struct input){.kind = INPUT_FOLDER}, NULL);
    role->office = NULL;
    role->listener_fd = -1;
    if (role->dials)
        uplink_dial(node->uplink, role->held.term > 0);
    return node;
}

void node_close(struct node *node) {
    coordinator_retire(node->coordinator);
    lookout_close(node->lookout);
    uplink_close(node->uplink);
    agent_close(node->agent);
    follower_free(&node->follower);
    queue_free(&node->reports);
    queue_free(&node->commands);
    free(node);
}

struct agent *node_agent(const struct node *node) {
    return node->agent;
}

bool node_is_needed(const struct node *node) {
    return node->abandonment.is_under_way;
}

void node_tick(struct node *node) {
    if (node->agent)
        agent_tick(node->agent);
    node_deliver(node); /* The coordinator's tick is to see what the agent's has found. */
    if (node->coordinator && node->follower.has_place)
        uplink_hang_up(node->uplink); /* Once the job has started, a rival is of no concern. */
    if (node->coordinator)
        coordinator_tick(node->coordinator);
    uplink_tick(node->uplink);
    follow(node, (struct input){.kind = INPUT_TICK}, NULL);
}

void node_report_signal(struct node *node, enum event_kind kind, int signal) {
    queue_push(&node->reports, &(struct message){.kind = REPORT_EVENT,
                                                 .body.event = {.kind = kind, .code = signal}});
}

void node_warn(struct node *node, const char *text) {
    char *line = format_text("warning%c%s", 0, text);
    queue_push(&node->reports, &(struct message){.kind = REPORT_SAY,
                                                 .data = line,
                                                 .size = sizeof "warning" + strlen(text)});
    free(line);
}

void node_forgive(struct node *node) {
    if (node->coordinator)
        coordinator_forgive(node->coordinator);
}
