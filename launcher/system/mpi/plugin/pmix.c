/* One build of this must load with any libpmix from version 4 on, since a wheel cannot know which
 * it will meet. PMIx's macros expand to functions that differ between versions, so the structures
 * are filled in by hand. Their strings are borrowed, which is safe since every call here blocks. */
#include "launcher/system/mpi/plugin/plugin.h"

#include <pmix.h>
#include <pmix_server.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/buffer.h"
#include "launcher/system/mpi/plugin/port_guard.h"

enum { MOST_INFOS = 24 };

struct fence {
    pmix_modex_cbfunc_t done;
    void *context;
};

struct infos {
    pmix_info_t list[MOST_INFOS];
    size_t count;
};

static struct pmix_calls calls;
static char own_host[256];

static void add(struct infos *infos, const char *key, pmix_value_t value) {
    pmix_info_t *info = &infos->list[infos->count++];
    snprintf(info->key, sizeof info->key, "%s", key);
    info->value = value;
}

static void add_text(struct infos *infos, const char *key, const char *text) {
    add(infos, key, (pmix_value_t){.type = PMIX_STRING, .data.string = (char *)text});
}

static void add_count(struct infos *infos, const char *key, int count) {
    add(infos, key, (pmix_value_t){.type = PMIX_UINT32, .data.uint32 = (uint32_t)count});
}

static void add_flag(struct infos *infos, const char *key) {
    add(infos, key, (pmix_value_t){.type = PMIX_BOOL, .data.flag = true});
}

static int check(pmix_status_t status, const char *call, struct fault *fault) {
    if (status == PMIX_SUCCESS || status == PMIX_OPERATION_SUCCEEDED)
        return 0;
    return fail(fault, "%s failed: %s", call, PMIx_Error_string(status));
}

static pmix_proc_t process(const char *name, pmix_rank_t rank) {
    pmix_proc_t proc = {.rank = rank};
    snprintf(proc.nspace, sizeof proc.nspace, "%s", name);
    return proc;
}

static pmix_status_t on_connected(const pmix_proc_t *proc, void *object, pmix_op_cbfunc_t done,
                                  void *context) {
    (void)object, (void)done, (void)context;
    calls.on_news(calls.context, proc->nspace, (int)proc->rank, RANK_INITIALISED, 0);
    return PMIX_OPERATION_SUCCEEDED;
}

static pmix_status_t on_finalized(const pmix_proc_t *proc, void *object, pmix_op_cbfunc_t done,
                                  void *context) {
    (void)object, (void)done, (void)context;
    calls.on_news(calls.context, proc->nspace, (int)proc->rank, RANK_FINALISED, 0);
    return PMIX_OPERATION_SUCCEEDED;
}

/* It is never answered. The launcher decides what follows, and meanwhile the rank may yet rescue.
 */
static pmix_status_t on_abort(const pmix_proc_t *proc, void *object, int status,
                              const char *message, pmix_proc_t *victims, size_t count,
                              pmix_op_cbfunc_t done, void *context) {
    (void)object, (void)message, (void)victims, (void)count, (void)done, (void)context;
    calls.on_news(calls.context, proc->nspace, (int)proc->rank, RANK_ABORTED, status);
    return PMIX_SUCCESS;
}

static pmix_status_t on_fence(const pmix_proc_t *procs, size_t count, const pmix_info_t *infos,
                              size_t info_count, char *data, size_t size, pmix_modex_cbfunc_t done,
                              void *context) {
    (void)infos, (void)info_count;
    struct fence *fence = count > 0 ? malloc(sizeof *fence) : NULL;
    if (!fence)
        return PMIX_ERR_NOMEM;
    *fence = (struct fence){done, context};
    calls.on_fence(calls.context, procs[0].nspace, fence, data, size);
    return PMIX_SUCCESS;
}

static void finish_fence(struct fence *fence, const void *data, size_t size) {
    /* A failed fence's ranks are dead, and PMIx has dropped its own record with them. */
    char *copy = data ? malloc(size + 1) : NULL;
    if (copy) {
        memcpy(copy, data, size);
        fence->done(PMIX_SUCCESS, size > 0 ? copy : NULL, size, fence->context, free, copy);
    }
    free(fence);
}

/* Every version tells a rank the port, as in PMIX_SERVER_URI4=name.0;tcp4://127.0.0.1:40123.
 * Returns 0 if it has none. */
static int server_port(void) {
    static const char prefix[] = "PMIX_SERVER_URI";
    pmix_proc_t nobody = process("accel-nobody", 0);
    char **variables = NULL;
    int port = 0;
    PMIx_server_setup_fork(&nobody, &variables);
    for (size_t i = 0; variables && variables[i]; i++) {
        if (strncmp(variables[i], prefix, strlen(prefix)) == 0 && strstr(variables[i], ";tcp"))
            port = (int)strtol(strrchr(variables[i], ':') + 1, NULL, 10);
        free(variables[i]);
    }
    free((void *)variables);
    return port;
}

static int start(const char *folder, const char *host, const struct pmix_calls *given,
                 struct fault *fault) {
    /* A newer libpmix copies as many callbacks as it knows, so null ones must follow ours. */
    static struct {
        pmix_server_module_t known;
        void *later[32];
    } module = {.known = {.client_connected = on_connected,
                          .client_finalized = on_finalized,
                          .abort = on_abort,
                          .fence_nb = on_fence}};
    calls = *given;
    snprintf(own_host, sizeof own_host, "%.*s", (int)strcspn(host, "."), host);
    struct infos infos = {0};
    add_text(&infos, PMIX_SERVER_TMPDIR, folder);
    add_text(&infos, PMIX_SYSTEM_TMPDIR, folder);
    add_text(&infos, PMIX_HOSTNAME, own_host);
    /* Open MPI 5 sends its error messages to the server, which prints them only as a gateway. */
    add_flag(&infos, PMIX_SERVER_GATEWAY);
    struct thread_list earlier;
    port_guard_list_threads(&earlier);
    if (check(PMIx_server_init(&module.known, infos.list, infos.count), "PMIx_server_init", fault) <
        0)
        return -1;
    int port = server_port(), error = port > 0 ? port_guard_start(port, &earlier) : 0;
    return error ? fail(fault, "cannot start a thread for PMIx: %s", strerror(error)) : 0;
}

/* Other nodes get made-up names: two launchers on one machine must not look like one node. */
static void describe_world(const struct pmix_world *world, struct buffer *nodes,
                           struct buffer *ranks, struct buffer *peers, int *first, int *size) {
    for (int node = 0; node < world->nodes; node++) {
        if (node == world->node) {
            *first = *size;
            buffer_printf(nodes, "%s%s", node ? "," : "", own_host);
        } else {
            buffer_printf(nodes, "%saccel-node-%d", node ? "," : "", node);
        }
        for (int i = 0; i < world->counts[node]; i++, ++*size) {
            buffer_printf(ranks, "%s%d", i ? "," : node ? ";" : "", *size);
            if (node == world->node)
                buffer_printf(peers, "%s%d", i ? "," : "", *size);
        }
    }
}

static int add_world(const struct pmix_world *world, struct fault *fault) {
    struct buffer nodes = {0}, ranks = {0}, peers = {0};
    int first = 0, size = 0, local = world->counts[world->node];
    describe_world(world, &nodes, &ranks, &peers, &first, &size);
    struct infos infos = {0};
    add_count(&infos, PMIX_UNIV_SIZE, size);
    add_count(&infos, PMIX_JOB_SIZE, size);
    add_count(&infos, PMIX_MAX_PROCS, size);
    add_count(&infos, PMIX_APPNUM, 0);
    add_count(&infos, PMIX_NUM_NODES, world->nodes);
    add_text(&infos, PMIX_NODE_MAP, buffer_text(&nodes));
    add_text(&infos, PMIX_PROC_MAP, buffer_text(&ranks));
    add_count(&infos, PMIX_LOCAL_SIZE, local);
    add_text(&infos, PMIX_LOCAL_PEERS, buffer_text(&peers));
    add(&infos, PMIX_LOCALLDR,
        (pmix_value_t){.type = PMIX_PROC_RANK, .data.rank = (pmix_rank_t)first});
    add_text(&infos, PMIX_TMPDIR, world->folder);
    add_text(&infos, PMIX_NSDIR, world->folder);
    add_flag(&infos, PMIX_TDIR_RMCLEAN);
    pmix_status_t status = PMIx_server_register_nspace(process(world->name, 0).nspace, local,
                                                       infos.list, infos.count, NULL, NULL);
    buffer_free(&nodes);
    buffer_free(&ranks);
    buffer_free(&peers);
    return check(status, "PMIx_server_register_nspace", fault);
}

static int add_rank(const char *name, int rank, char ***variables, struct fault *fault) {
    pmix_proc_t proc = process(name, (pmix_rank_t)rank);
    *variables = NULL;
    if (check(PMIx_server_register_client(&proc, geteuid(), getegid(), NULL, NULL, NULL),
              "PMIx_server_register_client", fault) < 0)
        return -1;
    return check(PMIx_server_setup_fork(&proc, variables), "PMIx_server_setup_fork", fault);
}

static void remove_world(const char *name) {
    PMIx_server_deregister_nspace(process(name, 0).nspace, NULL, NULL);
}

static int share(char *text, size_t room, struct fault *fault) {
    static const pmix_key_t key = "accel.rendezvous";
    pmix_proc_t self;
    if (check(PMIx_Init(&self, NULL, 0), "PMIx_Init", fault) < 0)
        return -1;
    struct infos infos = {0};
    add_flag(&infos, PMIX_COLLECT_DATA);
    pmix_value_t own = {.type = PMIX_STRING, .data.string = text}, *first = NULL;
    pmix_proc_t all = process(self.nspace, PMIX_RANK_WILDCARD), leader = process(self.nspace, 0);
    pmix_status_t status = PMIx_Put(PMIX_GLOBAL, key, &own);
    if (status == PMIX_SUCCESS)
        status = PMIx_Commit();
    if (status == PMIX_SUCCESS)
        status = PMIx_Fence(&all, 1, infos.list, infos.count);
    if (status == PMIX_SUCCESS)
        status = PMIx_Get(&leader, key, NULL, 0, &first);
    if (status == PMIX_SUCCESS && first->type == PMIX_STRING) {
        snprintf(text, room, "%s", first->data.string);
        free(first->data.string);
    }
    free(first);
    int result = check(status, "the exchange through mpirun", fault);
    PMIx_Finalize(NULL, 0);
    return result;
}

__attribute__((visibility("default"))) extern const struct pmix_plugin accel_pmix_plugin;
const struct pmix_plugin accel_pmix_plugin = {start,        add_world,    add_rank,
                                              finish_fence, remove_world, share};
