#include "runtime/store/left_shards.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "runtime/store/cleanup.h"
#include "runtime/store/writer.h"

struct path left_shards_folder(const struct store *store, uint64_t attempt_token,
                               const struct manifest *manifest) {
    char name[96];
    snprintf(name, sizeof name, LEFT_SHARDS "-%016" PRIx64 "-step-%" PRIu64 "%s", attempt_token,
             manifest->cursor.step, manifest->hooks_due ? "-hooks" : "");
    return path_join(store->checkpoints.text, name);
}

static struct path receipt_of(const char *folder, struct part_name part) {
    char name[sizeof part.text + sizeof RECEIPT_SUFFIX];
    snprintf(name, sizeof name, "%s" RECEIPT_SUFFIX, part.text);
    return path_join(folder, name);
}

int left_shards_put(const struct store *store, const char *folder, struct part *part,
                    struct fault *fault) {
    struct path receipt = receipt_of(folder, part->name);
    if (store_make_folder(store, folder, fault) < 0)
        return -1;
    int fd = open(receipt.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return errno == EEXIST ? 0
                               : fail(fault, "cannot write %s: %s", receipt.text, strerror(errno));
    json_t *files = json_object();
    int result =
        part_count(part) > 0 ? part_write(part, folder, store->link->page, files, fault) : 0;
    if (result == 0 && json_dumpfd(files, fd, JSON_COMPACT) < 0)
        result = fail(fault, "cannot write %s: %s", receipt.text, strerror(errno));
    json_decref(files);
    close_fd(&fd);
    if (result < 0) {
        unlink(path_join(folder, part->name.text).text);
        unlink(receipt.text);
    }
    return result;
}

/* A link leaves the part for the next rescuer, should this one die. Half a receipt is no JSON. */
bool left_shards_take(const struct store *store, const char *folder, int shard, json_t *files) {
    struct part_name name = part_name_of_shard(shard);
    struct path from = path_join(folder, name.text), to = path_join(store->hidden.text, name.text);
    json_t *receipt = json_load_file(receipt_of(folder, name).text, 0, NULL);
    bool taken = json_is_object(receipt) &&
                 (json_object_size(receipt) == 0 || link(from.text, to.text) == 0 ||
                  rename(from.text, to.text) == 0) &&
                 json_object_update(files, receipt) == 0;
    json_decref(receipt);
    return taken;
}
