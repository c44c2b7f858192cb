#include "launcher/system/gpu/cards.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/base/number.h"
#include "config/base/thread.h"
#include "config/base/words.h"
#include "launcher/base/support.h"

/* For a driver that came without NVML. */
static int count_device_files(void) {
    glob_t files;
    if (access("/dev/nvidiactl", F_OK) < 0 || glob("/dev/nvidia[0-9]*", 0, NULL, &files) != 0)
        return 0;
    int count = (int)min_u64(files.gl_pathc, MOST_CARDS);
    globfree(&files);
    return count;
}

static int by_bus_id(const void *left, const void *right) {
    return strcmp(((const struct card *)left)->bus.id, ((const struct card *)right)->bus.id);
}

/* CUDA does not number the cards that this process may not use. */
static void *list_all(void *cards) {
    struct cards *all = cards;
    const struct nvml *nvml = nvml_load();
    unsigned count = 0;
    if (nvml)
        nvml->count(&count);
    for (unsigned index = 0; index < count && all->count < MOST_CARDS; index++) {
        struct card card = {.number = (int)index};
        int result = nvml->by_index(index, &card.handle);
        if (result == MANAGEMENT_OK)
            result = nvml->uuid(card.handle, card.uuid, sizeof card.uuid);
        if (result != MANAGEMENT_OK && result != MANAGEMENT_NO_PERMISSION)
            fault_set(&all->warning, "GPU %u does not answer (%s), and is left out", index,
                      nvml->error_text(result));
        if (result != MANAGEMENT_OK)
            continue;
        nvml->name(card.handle, card.name, sizeof card.name);
        nvml->bus(card.handle, &card.bus);
        card.instance = card.handle;
        all->list[all->count++] = card;
    }
    qsort(all->list, (size_t)all->count, sizeof *all->list, by_bus_id);
    return NULL;
}

static bool look_up(const struct nvml *nvml, const struct cards *all, const char *id,
                    struct card *card) {
    int64_t index = -1;
    void *instance = NULL, *parent = NULL;
    if (!number_parse_count(id, &index))
        index = -1;
    if (starts_with(id, "MIG-") && (nvml->by_uuid(id, &instance) != MANAGEMENT_OK ||
                                    nvml->parent_of_instance(instance, &parent) != MANAGEMENT_OK))
        return false;
    int matches = 0;
    for (int i = 0; i < all->count; i++) {
        if (i != index && all->list[i].handle != parent && !starts_with(all->list[i].uuid, id))
            continue;
        *card = all->list[i];
        card->instance = instance ? instance : card->handle;
        matches++;
    }
    return matches == 1;
}

static bool is_id(const char *text) {
    int64_t index = 0;
    return number_parse_count(text, &index) || starts_with(text, "GPU-") ||
           starts_with(text, "MIG-");
}

static int add(struct cards *cards, const struct nvml *nvml, const struct cards *all,
               const char *id, struct fault *fault) {
    if (cards->count == MOST_CARDS)
        return fail(fault, "the limit is %d GPUs", MOST_CARDS);
    struct card *card = &cards->list[cards->count++];
    if (all->warning.text[0] && !strchr(id, '-'))
        return fail(fault, "%s, so indices may have shifted; name the others by their GPU-... ids",
                    all->warning.text);
    if (nvml && !look_up(nvml, all, id, card))
        return fail(fault,
                    "the driver has %d GPU%s, and \"%.80s\" does not name one; see nvidia-smi -L",
                    all->count, plural((uint64_t)all->count), id);
    if (!nvml)
        snprintf(card->uuid, sizeof card->uuid, "%s", id);
    for (const struct card *other = cards->list; other < card; other++)
        if (other->instance == card->instance && strcmp(other->uuid, card->uuid) == 0)
            return fail(fault, "GPU %.80s is listed twice", id);
    return 0;
}

static int choose(struct cards *cards, const struct nvml *nvml, const struct cards *all,
                  const char *list, bool strict, struct fault *fault) {
    char *copy = format_text("%s", list), *rest = copy;
    int result = 0;
    while (result == 0 && rest && *rest) {
        char *id = strsep(&rest, ",");
        id += strspn(id, " ");
        for (size_t size = strlen(id); size > 0 && id[size - 1] == ' ';)
            id[--size] = '\0';
        if (is_id(id))
            result = add(cards, nvml, all, id, fault);
        else if (strict)
            result = fail(
                fault, "\"%.80s\" is no GPU; list indices, GPU-... or MIG-... ids with commas", id);
        else
            break;
    }
    free(copy);
    return result;
}

int cards_find(struct cards *cards, const char *list, bool strict, bool by_bus,
               struct fault *fault) {
    cards->count = 0;
    struct cards *all = allocate(1, sizeof *all);
    bool asks_driver = !list || *list;
    if (asks_driver)
        thread_call(list_all, all);
    const struct nvml *nvml = asks_driver ? nvml_load() : NULL;
    if (!nvml && !list)
        all->count = count_device_files();
    int result = list ? choose(cards, nvml, all, list, strict, fault) : 0;
    if (!list && all->count > 0)
        *cards = *all;
    cards->warning = all->warning;
    bool by_uuid = list && strchr(list, '-');
    for (int i = 1; !by_bus && !by_uuid && i < all->count; i++)
        if (strcmp(all->list[i].name, all->list[0].name) != 0)
            memset(cards->list, 0, sizeof cards->list);
    free(all);
    return result;
}
