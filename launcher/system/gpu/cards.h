/* The GPUs that the workers will see, in the order in which CUDA will number them. */
#pragma once

#include "config/base/fault.h"
#include "launcher/system/gpu/nvml.h"

enum { MOST_CARDS = 128 };

struct card {
    void *handle;   /* NVML's, for the whole card; NULL where nothing is known of it */
    void *instance; /* for its memory: the MIG instance, or the card again */
    int number;     /* as nvidia-smi shows it */
    char uuid[ID_BYTES], name[ID_BYTES];
    struct card_bus bus;
};

struct cards {
    int count;
    struct card list[MOST_CARDS];
    struct fault warning; /* empty unless a card does not answer */
};

/* `list` is as in CUDA_VISIBLE_DEVICES, or NULL for all. Where there is a driver, an entry that it
 * lacks is refused; elsewhere the list is taken at its word. With `strict`, so is an entry that
 * would end the list for CUDA. Indices count in bus order, unless `by_bus` is off, and then say
 * which card they mean only if all are of one model. */
int cards_find(struct cards *cards, const char *list, bool strict, bool by_bus,
               struct fault *fault);
