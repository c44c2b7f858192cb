#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/names.h"
#include "config/base/number.h"
#include "launcher/commands/ctl/ctl.h"
#include "launcher/commands/ctl/suspicion.h"
#include "runtime/store/listing.h"
#include "runtime/store/reader.h"

/* NULL if a running job has pruned it meanwhile. */
static json_t *verify(const char *checkpoints, const char *name, uint64_t step_in_name,
                      uint64_t doubt) {
    struct path path = path_join(checkpoints, name);
    struct checkpoint checkpoint;
    struct fault fault;
    if (checkpoint_open_verified(&checkpoint, path.text, NULL, &fault) < 0)
        return access(path.text, F_OK) < 0
                   ? NULL
                   : json_pack("{ss sI sb so}", "name", name, "step", (json_int_t)step_in_name,
                               "sound", false, "problem",
                               json_text(fault.text, strlen(fault.text)));
    const struct manifest *manifest = &checkpoint.manifest;
    uint64_t bytes = files_bytes(manifest->files);
    json_t *row =
        json_pack("{ss sI sb ss sI sI}", "name", name, "step", (json_int_t)manifest->cursor.step,
                  "sound", true, "kind", checkpoint_kind_names[manifest->kind], "workers",
                  (json_int_t)manifest->workers, "bytes", (json_int_t)bytes);
    json_t *suspicion = suspicion_of_checkpoint(manifest, doubt);
    if (suspicion)
        json_object_set_new(row, "suspect", suspicion);
    checkpoint_close(&checkpoint);
    return row;
}

static void print_row(const json_t *row) {
    bool is_suspect = json_object_get(row, "suspect") != NULL;
    printf("%-16s ", text_at(row, "name"));
    if (json_is_true(json_object_get(row, "sound")))
        printf("%-8s %-8s %10s", is_suspect ? "SUSPECT" : "sound", text_at(row, "kind"),
               number_format_bytes((uint64_t)number_at(row, "bytes")).text);
    else
        fputs("DAMAGED  ", stdout);
    fputs(is_suspect ? "  " : "", stdout);
    print_text(text_at(row, is_suspect ? "suspect" : "problem"));
    putchar('\n');
    fflush(stdout);
}

/* Takes the row over. False if its checkpoint is damaged. */
static bool add_row(json_t *rows, json_t *row, bool prints) {
    bool sound = !json_is_false(json_object_get(row, "sound"));
    if (row && prints)
        print_row(row);
    json_array_append_new(rows, row);
    return sound;
}

static bool add_named(json_t *rows, const char *checkpoints, uint64_t doubt, bool prints) {
    struct names names = names_read(checkpoints, NULL, alphasort);
    bool sound = true;
    for (int i = 0; i < names.count; i++) {
        const char *name = names.list[i]->d_name;
        struct path manifest = path_join(path_join(checkpoints, name).text, MANIFEST_NAME);
        if (is_checkpoint_name(name) && access(manifest.text, F_OK) == 0)
            sound &= add_row(rows, verify(checkpoints, name, 0, doubt), prints);
    }
    names_free(names);
    return sound;
}

int ctl_checkpoints(const struct wish *wish) {
    struct path checkpoints = path_join(wish->folders[0], CHECKPOINTS_FOLDER);
    struct listing listing;
    struct fault fault;
    bool sound = listing_read(&listing, checkpoints.text, &fault) == 0;
    if (!sound)
        complain("%s", fault.text);
    uint64_t doubt = suspicion_doubt(wish->folders[0]);
    json_t *rows = json_array();
    for (size_t i = 0; i < listing.count; i++) {
        const struct entry *entry = &listing.entries[i];
        sound &=
            add_row(rows, verify(checkpoints.text, entry->name, entry->step, doubt), !wish->json);
    }
    sound &= add_named(rows, checkpoints.text, doubt, !wish->json);
    if (wish->json)
        print_json(json_incref(rows));
    else if (sound && json_array_size(rows) == 0)
        puts("there is no checkpoint yet");
    json_decref(rows);
    listing_free(&listing);
    return sound ? 0 : EXIT_FAILURE;
}
