/* Takes over the default_config.yaml that `accelerate config` writes. This needs no Accelerate, so
 * it knows only the keys that have equivalents here, and lists the rest. */
#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "config/base/number.h"
#include "launcher/commands/config/wizard.h"
#include "launcher/commands/config/yaml_file.h"
#include "launcher/plan/cli/accelerate.h"

/* What always holds here. */
static const char *const given[] = {"compute_environment=LOCAL_MACHINE",
                                    "rdzv_backend=static",
                                    "rdzv_backend=c10d",
                                    "same_network=true",
                                    "main_training_function=main",
                                    "downcast_bf16=no"};

struct import {
    struct document document;
    json_t *left, *taken; /* their keys */
    struct buffer done;
    struct fault *fault;
    int result;
};

/* NULL for a key that is absent or false. */
static const char *text_of(const json_t *value) {
    return json_is_true(value) ? "true" : json_string_value(value);
}

static const char *take(struct import *import, const char *key, const char *otherwise) {
    json_t *value = json_object_get(import->left, key);
    json_array_append(import->taken, value);
    json_object_del(import->left, key);
    return text_of(value) ? text_of(value) : otherwise;
}

/* "true", or NULL. */
static const char *take_switch(struct import *import, const char *key) {
    return is_among(take(import, key, "0"), " 0 false no off ") ? NULL : "true";
}

/* NULL removes what an earlier import may have left. */
static void put(struct import *import, const char *name, const char *value) {
    if (import->result < 0)
        return;
    size_t size = import->document.text.size;
    import->result = document_set(&import->document, name, value, import->fault);
    if (value)
        buffer_printf(&import->done, "  %s = %s\n", name, value);
    else if (size != import->document.text.size)
        buffer_printf(&import->done, "  %s is removed\n", name);
}

/* For the name of a mode, where "no" is the same as none. */
static void put_mode(struct import *import, const char *name, const char *value,
                     int (*to_case)(int)) {
    char *text = value && !same_name(value, "no") ? in_case(value, to_case) : NULL;
    put(import, name, text);
    free(text);
}

/* With `alone`, Accelerate starts one process whatever the counts are. */
static void take_machines(struct import *import, bool alone) {
    const char *processes = take(import, "num_processes", "-1"),
               *machines = take(import, "num_machines", "1");
    const char *host = take(import, "main_process_ip", NULL),
               *port = take(import, "main_process_port", NULL),
               *rank = take(import, "machine_rank", NULL),
               *hosts = take(import, "mpirun_config.mpirun_hostfile", NULL);
    if (alone)
        processes = machines = "1";
    bool counted = strcmp(processes, "-1") != 0;
    int64_t total = 0, nodes = 0;
    if (!number_parse_count(machines, &nodes) || nodes < 1 ||
        (counted && (!number_parse_count(processes, &total) || total % nodes != 0))) {
        import->result =
            fail(import->fault,
                 "num_processes (%.40s) cannot be shared evenly among num_machines (%.40s)",
                 counted ? processes : "not set", machines);
        return;
    }
    put(import, "launch.workers",
        counted ? number_format((double)total / (double)nodes).text : NULL);
    put(import, "launch.rank_variables", alone ? "several" : NULL);
    bool meets = nodes > 1 && host && !hosts;
    char *rendezvous =
        meets ? format_text(strchr(host, ':') ? "[%s]:%s" : "%s:%s", host, port ? port : "29500")
              : NULL;
    char *host_file =
        hosts && !alone ? format_text("%s%s", strchr(hosts, '/') ? "" : "./", hosts) : NULL;
    put(import, "launch.master_port",
        nodes == 1 && !alone && port && strcmp(port, "0") != 0 ? port : NULL);
    put(import, "cluster.nodes", nodes > 1 ? machines : NULL);
    put(import, "cluster.rendezvous", rendezvous);
    put(import, "cluster.node_rank", meets ? rank : NULL);
    put(import, "cluster.hosts", host_file);
    free(rendezvous);
    free(host_file);
}

static void take_compiler(struct import *import) {
    static const char *const switches[][2] = {
        {"dynamo_config.dynamo_use_fullgraph", "env.ACCELERATE_DYNAMO_USE_FULLGRAPH"},
        {"dynamo_config.dynamo_use_dynamic", "env.ACCELERATE_DYNAMO_USE_DYNAMIC"},
        {"dynamo_config.dynamo_use_regional_compilation",
         "env.ACCELERATE_DYNAMO_USE_REGIONAL_COMPILATION"}};
    /* Old files have it at the top. */
    const char *backend =
        take(import, "dynamo_backend", take(import, "dynamo_config.dynamo_backend", NULL));
    put_mode(import, "env.ACCELERATE_DYNAMO_BACKEND", backend, toupper);
    put(import, "env.ACCELERATE_DYNAMO_MODE", take(import, "dynamo_config.dynamo_mode", NULL));
    for (size_t i = 0; i < COUNT_OF(switches); i++) {
        /* Left unset, dynamic shapes are not off but automatic. */
        bool is_set = json_object_get(import->left, switches[i][0]);
        const char *value = take_switch(import, switches[i][0]);
        put(import, switches[i][1], value || !is_set ? value : "false");
    }
}

static void take_all(struct import *import) {
    /* A bare NO is YAML's false. */
    const json_t *type = json_object_get(import->left, "distributed_type");
    const char *kind = json_is_false(type) ? "NO" : type ? text_of(type) : "";
    if (is_among(kind, " NO MULTI_CPU MULTI_GPU "))
        take(import, "distributed_type", NULL);
    take_machines(import, same_name(kind, "NO"));

    /* Accelerate looks at use_cpu only where it does not start the workers through torchrun. */
    bool may_use_cpu = !*kind || same_name(kind, "NO");
    const char *gpus = take(import, "gpu_ids", NULL);
    if ((take_switch(import, "use_cpu") && may_use_cpu) || same_name(kind, "MULTI_CPU"))
        gpus = "none";
    put(import, "launch.gpus", gpus);
    put(import, "launch.bind", take_switch(import, "enable_cpu_affinity"));

    /* Old files say "fp16: true" instead. */
    bool is_old = take_switch(import, "fp16") && !json_object_get(import->left, "mixed_precision");
    put_mode(import, "env.ACCELERATE_MIXED_PRECISION",
             take(import, "mixed_precision", is_old ? "fp16" : NULL), tolower);
    put(import, "env.ACCELERATE_DEBUG_MODE", take_switch(import, "debug"));
    take_compiler(import);
}

static void list_the_rest(json_t *left, struct buffer *out) {
    const char *key = NULL;
    json_t *value = NULL;
    json_object_foreach (left, key, value) {
        char *pair = format_text("%s=%s", key, text_of(value) ? text_of(value) : "");
        bool holds = !text_of(value);
        for (size_t i = 0; i < COUNT_OF(given); i++)
            holds |= same_name(pair, given[i]);
        if (!holds)
            buffer_printf(out, "  %s: %.80s\n", key, text_of(value));
        free(pair);
    }
}

int config_import(const struct call *call, struct fault *fault) {
    struct path usual = accelerate_default_file();
    const char *path = call->count > 0 ? call->words[0] : usual.text;
    struct import import = {.left = json_object(), .taken = json_array(), .fault = fault};
    struct buffer rest = {0};
    import.result = document_open(&import.document, call->file, fault);
    if (import.result == 0 && (import.result = yaml_file_read(path, import.left, fault)) == 0) {
        bool has_type = json_object_get(import.left, "distributed_type");
        take_all(&import);
        if (!has_type && json_array_size(import.taken) == 0)
            import.result = fail(fault, "it has none of the keys that `accelerate config` writes");
        list_the_rest(import.left, &rest);
        /* The launcher's warning that the file is not used is due only while some of it is not. */
        if (strcmp(path, usual.text) == 0)
            put(&import, "launch.accelerate_config", rest.size == 0 ? "none" : NULL);
    }
    if (import.result < 0 || (import.result = document_save(&import.document, fault)) < 0) {
        fault_set(fault, "cannot import %s: %s", path, fault->text);
    } else {
        printf("Wrote to %s:\n%s", import.document.path.text, buffer_text(&import.done));
        if (rest.size > 0)
            printf("These have no equivalent; give accel-launch --config_file %s if the script "
                   "needs them:\n%s",
                   path, rest.data);
    }
    document_free(&import.document);
    buffer_free(&import.done);
    buffer_free(&rest);
    json_decref(import.left);
    json_decref(import.taken);
    return import.result;
}
