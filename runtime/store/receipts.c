#include "runtime/store/receipts.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/names.h"
#include "config/base/words.h"
#include "runtime/store/cleanup.h"
#include "runtime/store/writer.h"

#define DRAFT_NAME "manifest" RECEIPT_SUFFIX

static struct path receipt_of(const struct store *store, json_int_t rank) {
    char name[48];
    snprintf(name, sizeof name, "rank-%" JSON_INTEGER_FORMAT RECEIPT_SUFFIX, rank);
    return path_join(store->hidden.text, name);
}

static int write_json(const char *path, const json_t *value, struct fault *fault) {
    struct buffer text = {.data = json_dumps(value, JSON_COMPACT)};
    text.size = text.data ? strlen(text.data) : 0;
    int result = text.data ? text_write(path, &text, fault) : fail(fault, "out of memory");
    free(text.data);
    return result;
}

static json_int_t newest_commit(const struct store *store) {
    struct listing listing;
    struct fault ignored;
    listing_read(&listing, store->checkpoints.text, &ignored);
    json_int_t commit = listing.count > 0 ? (json_int_t)listing.entries[0].commit : 0;
    listing_free(&listing);
    return commit;
}

int receipts_announce(struct store *store, const struct manifest *manifest, json_t *writers,
                      struct fault *fault) {
    struct buffer text = {0};
    int result = store_make_folder(store, store->hidden.text, fault) < 0
                     ? -1
                     : manifest_encode(manifest, &text, fault);
    json_t *draft = json_pack("{ss sO sI}", "manifest", buffer_text(&text), "writers", writers,
                              "follows", newest_commit(store));
    if (result == 0)
        result = write_json(path_join(store->hidden.text, DRAFT_NAME).text, draft, fault);
    json_decref(draft);
    buffer_free(&text);
    return result;
}

int receipts_leave(const struct store *store, json_t *files, struct fault *fault) {
    return write_json(receipt_of(store, store->link->rank).text, files, fault);
}

/* Half a receipt is no JSON. */
int receipts_gather(const struct store *store, const json_t *writers, json_t *files,
                    struct fault *fault) {
    for (size_t i = 0; i < json_array_size(writers); i++) {
        json_int_t rank = json_integer_value(json_array_get(writers, i));
        json_t *receipt = json_load_file(receipt_of(store, rank).text, 0, NULL);
        int result = json_object_update(files, receipt);
        json_decref(receipt);
        if (result < 0)
            return fail(fault, "rank %" JSON_INTEGER_FORMAT " has left no receipt for its parts",
                        rank);
    }
    return 0;
}

/* If the newest checkpoint is no longer the one that it followed, the run has gone on, or somebody
 * has taken it back. */
static void salvage(struct store *store) {
    json_t *draft = json_load_file(path_join(store->hidden.text, DRAFT_NAME).text, 0, NULL);
    const json_t *text = json_object_get(draft, "manifest");
    struct manifest manifest = {0};
    struct fault fault;
    if (json_is_string(text) &&
        manifest_decode(&manifest, json_string_value(text), json_string_length(text), &fault) ==
            0 &&
        json_integer_value(json_object_get(draft, "follows")) == newest_commit(store)) {
        /* The committer may have died while it wrote this. */
        unlink(path_join(store->hidden.text, MANIFEST_NAME).text);
        if (receipts_gather(store, json_object_get(draft, "writers"), manifest.files, &fault) ==
                0 &&
            store_commit(store, &manifest, &fault) == 0)
            link_say(store->link,
                     "the parts of step %" PRIu64 " were all written, so it is committed",
                     manifest.cursor.step);
        else
            link_say(store->link, "the save of step %" PRIu64 " was cut short, and is lost: %s",
                     manifest.cursor.step, fault.text);
    }
    manifest_free(&manifest);
    json_decref(draft);
}

static int is_being_written(const struct dirent *entry) {
    return starts_with(entry->d_name, BEING_WRITTEN) && !strstr(entry->d_name, ".left-");
}

void receipts_salvage(const struct store *store) {
    store_gather(store);
    struct names names = names_read(store->workspace.text, is_being_written, alphasort);
    for (int i = 0; i < names.count; i++) {
        struct store earlier = *store;
        earlier.hidden = path_join(store->workspace.text, names.list[i]->d_name);
        salvage(&earlier);
    }
    names_free(names);
}
