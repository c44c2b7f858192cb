#include "launcher/system/mpi/pmi.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#include "config/base/files.h"
#include "launcher/base/support.h"
#include "launcher/base/watch.h"

/* The limits that MPICH's own starter announces. */
enum { MOST_NAME_BYTES = 256, MOST_KEY_BYTES = 64, MOST_VALUE_BYTES = 1024 };
enum { MOST_LINE_BYTES = 4096 };

struct client {
    struct pmi_server *server;
    int rank;
    struct watch *socket;
    struct buffer input;
};

struct pmi_server {
    uv_loop_t *loop;
    struct mpi_calls calls;
    char name[64];
    int size, first, count; /* of the world's ranks, and of those here */
    struct client *clients;
    json_t *table;
    struct buffer fresh; /* keys and values put since the last barrier, each ending with a NUL */
    int at_barrier;
};

struct field {
    char text[MOST_VALUE_BYTES + 1];
};

/* From a line such as "cmd=get kvsname=a key=b". It is empty if the line has none. */
static struct field field_of(const char *line, const char *label) {
    struct field field = {""};
    for (; *line; line += strspn(line, " ")) {
        size_t size = strcspn(line, " ");
        if (starts_with(line, label))
            snprintf(field.text, sizeof field.text, "%.*s", (int)(size - strlen(label)),
                     line + strlen(label));
        line += size;
    }
    return field;
}

/* A rank waits for each reply before it asks again, so the socket always has room. */
PRINTF_LIKE(2, 3) static void reply(const struct client *client, const char *format, ...) {
    struct buffer line = {0};
    va_list arguments;
    va_start(arguments, format);
    buffer_vprintf(&line, format, arguments);
    va_end(arguments);
    buffer_puts(&line, "\n");
    if (client->socket)
        send(client->socket->fd, line.data, line.size, MSG_NOSIGNAL);
    buffer_free(&line);
}

static void store(struct pmi_server *server, const char *key, const char *value) {
    json_object_set_new_nocheck(server->table, key, json_string_nocheck(value));
}

static void tell(const struct client *client, enum rank_news news, int status) {
    const struct mpi_calls *calls = &client->server->calls;
    calls->on_news(calls->context, client->rank, news, status);
}

/* A library that asks for version 2 falls back to the one in the reply, or says that it cannot. */
static void on_init(struct client *client, const char *line) {
    bool known = strcmp(field_of(line, "pmi_version=").text, "1") == 0;
    tell(client, RANK_INITIALISED, 0);
    reply(client, "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=%d", known ? 0 : -1);
}

static void on_put(struct client *client, const char *line) {
    struct field key = field_of(line, "key="), value = field_of(line, "value=");
    store(client->server, key.text, value.text);
    buffer_printf(&client->server->fresh, "%s%c%s%c", key.text, 0, value.text, 0);
    reply(client, "cmd=put_result rc=0 msg=success");
}

static void on_get(const struct client *client, const char *line) {
    const json_t *value = json_object_get(client->server->table, field_of(line, "key=").text);
    if (value)
        reply(client, "cmd=get_result rc=0 msg=success value=%s", json_string_value(value));
    else
        reply(client, "cmd=get_result rc=-1 msg=key_not_found value=unknown");
}

static void on_barrier(struct pmi_server *server) {
    if (++server->at_barrier != server->count)
        return;
    struct buffer fresh = server->fresh;
    server->fresh = (struct buffer){0};
    server->calls.on_fence(server->calls.context, buffer_text(&fresh), fresh.size);
    buffer_free(&fresh);
}

/* False for what is not supported, such as spawning. */
static bool answer(struct client *client, const char *line) {
    struct pmi_server *server = client->server;
    struct field command = field_of(line, "cmd=");
    if (strcmp(command.text, "init") == 0) {
        on_init(client, line);
    } else if (strcmp(command.text, "get_maxes") == 0) {
        reply(client, "cmd=maxes rc=0 kvsname_max=%d keylen_max=%d vallen_max=%d", MOST_NAME_BYTES,
              MOST_KEY_BYTES, MOST_VALUE_BYTES);
    } else if (strcmp(command.text, "get_appnum") == 0) {
        reply(client, "cmd=appnum rc=0 appnum=0");
    } else if (strcmp(command.text, "get_universe_size") == 0) {
        reply(client, "cmd=universe_size rc=0 size=%d", server->size);
    } else if (strcmp(command.text, "get_my_kvsname") == 0) {
        reply(client, "cmd=my_kvsname rc=0 kvsname=%s", server->name);
    } else if (strcmp(command.text, "put") == 0) {
        on_put(client, line);
    } else if (strcmp(command.text, "get") == 0) {
        on_get(client, line);
    } else if (strcmp(command.text, "barrier_in") == 0) {
        on_barrier(server);
    } else if (strcmp(command.text, "finalize") == 0) {
        tell(client, RANK_FINALISED, 0);
        reply(client, "cmd=finalize_ack rc=0");
    } else if (strcmp(command.text, "abort") == 0) {
        tell(client, RANK_ABORTED, (int)strtol(field_of(line, "exitcode=").text, NULL, 10));
    } else {
        return false;
    }
    return true;
}

/* Closing the socket makes the rank's call fail, where silence would leave it waiting. */
static void read_requests(void *context) {
    struct client *client = context;
    struct buffer *input = &client->input;
    bool open = file_read_rest(client->socket->fd, MOST_LINE_BYTES, input) < 0 && errno == EAGAIN;
    for (char *end = NULL; input->size > 0 && (end = memchr(input->data, '\n', input->size));) {
        *end = '\0';
        open &= answer(client, input->data);
        buffer_drop_front(input, (size_t)(end + 1 - input->data));
    }
    if (!open || input->size > MOST_LINE_BYTES)
        watch_close(&client->socket);
}

/* Tells the ranks which of them share a node: "(first node,nodes,ranks on each)" for each run of
 * equal nodes. If that does not fit, the library finds out by itself. */
static void store_layout(struct pmi_server *server, const struct pmix_world *world) {
    struct buffer layout = {0};
    buffer_puts(&layout, "(vector");
    for (int first = 0, node = 1; node <= world->nodes; node++) {
        if (node < world->nodes && world->counts[node] == world->counts[first])
            continue;
        buffer_printf(&layout, ",(%d,%d,%d)", first, node - first, world->counts[first]);
        first = node;
    }
    buffer_puts(&layout, ")");
    if (layout.size < MOST_VALUE_BYTES)
        store(server, "PMI_process_mapping", buffer_text(&layout));
    buffer_free(&layout);
}

struct pmi_server *pmi_open(uv_loop_t *loop, const struct pmix_world *world,
                            struct mpi_calls calls) {
    struct pmi_server *server = allocate(1, sizeof *server);
    *server = (struct pmi_server){.loop = loop,
                                  .calls = calls,
                                  .count = world->counts[world->node],
                                  .table = must_have(json_object())};
    server->clients = allocate((size_t)server->count, sizeof *server->clients);
    snprintf(server->name, sizeof server->name, "%s", world->name);
    for (int node = 0; node < world->nodes; node++) {
        server->first += node < world->node ? world->counts[node] : 0;
        server->size += world->counts[node];
    }
    store_layout(server, world);
    return server;
}

int pmi_add_rank(struct pmi_server *server, int rank, struct environment *own) {
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return -1;
    struct client *client = &server->clients[rank - server->first];
    *client = (struct client){.server = server,
                              .rank = rank,
                              .socket = watch_start(server->loop, ends[0], read_requests, client)};
    environment_set_number(own, "PMI_FD", ends[1]);
    environment_set_number(own, "PMI_RANK", rank);
    environment_set_number(own, "PMI_SIZE", server->size);
    return ends[1];
}

void pmi_catch_up(struct pmi_server *server) {
    for (int i = 0; server && i < server->count; i++)
        if (server->clients[i].socket)
            read_requests(&server->clients[i]);
}

bool pmi_finish_barrier(struct pmi_server *server, const char *data, size_t size) {
    if (!server || server->at_barrier < server->count)
        return false;
    server->at_barrier = 0;
    for (const char *end = data + size, *key = data; key < end;) {
        const char *value = key + strnlen(key, (size_t)(end - key)) + 1;
        if (value >= end || !memchr(value, '\0', (size_t)(end - value)))
            break;
        store(server, key, value);
        key = value + strlen(value) + 1;
    }
    for (int i = 0; i < server->count; i++)
        reply(&server->clients[i], "cmd=barrier_out rc=0");
    return true;
}

void pmi_close(struct pmi_server *server) {
    if (!server)
        return;
    for (int i = 0; i < server->count; i++) {
        watch_close(&server->clients[i].socket);
        buffer_free(&server->clients[i].input);
    }
    json_decref(server->table);
    buffer_free(&server->fresh);
    free(server->clients);
    free(server);
}
