#include <hwloc.h>
#include <hwloc/glibc-sched.h>

#include "launcher/system/gpu/plugin/plugin.h"

static void near_card(hwloc_topology_t topology, const struct card *card, const cpu_set_t *allowed,
                      cpu_set_t *set) {
    hwloc_obj_t device = card->handle
                             ? hwloc_get_pcidev_by_busid(topology, card->bus.domain, card->bus.bus,
                                                         card->bus.device, 0)
                             : NULL;
    if (!device)
        return;
    hwloc_cpuset_to_glibc_sched_affinity(
        topology, hwloc_get_non_io_ancestor_obj(topology, device)->cpuset, set, sizeof *set);
    CPU_AND(set, set, allowed);
}

static bool share_evenly(hwloc_topology_t topology, const cpu_set_t *allowed, int workers,
                         cpu_set_t *sets) {
    hwloc_bitmap_t usable = hwloc_bitmap_alloc();
    hwloc_bitmap_t *shares = (hwloc_bitmap_t *)calloc((size_t)workers, sizeof(hwloc_bitmap_t));
    bool done =
        usable && shares &&
        hwloc_cpuset_from_glibc_sched_affinity(topology, usable, allowed, sizeof *allowed) == 0 &&
        hwloc_topology_restrict(topology, usable, 0) == 0;
    hwloc_obj_t root = hwloc_get_root_obj(topology);
    done = done && hwloc_distrib(topology, &root, 1, shares, (unsigned)workers, INT_MAX, 0) == 0;
    for (int i = 0; done && i < workers; i++) {
        hwloc_cpuset_to_glibc_sched_affinity(topology, shares[i], &sets[i], sizeof *sets);
        hwloc_bitmap_free(shares[i]);
    }
    free((void *)shares);
    hwloc_bitmap_free(usable);
    return done;
}

static bool choose(const struct card *cards, int workers, cpu_set_t *sets) {
    hwloc_topology_t topology;
    cpu_set_t allowed;
    if (sched_getaffinity(0, sizeof allowed, &allowed) < 0 || hwloc_topology_init(&topology) < 0)
        return false;
    if (cards)
        hwloc_topology_set_type_filter(topology, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
    bool done = hwloc_topology_load(topology) == 0 &&
                (cards || share_evenly(topology, &allowed, workers, sets));
    for (int i = 0; done && cards && i < workers; i++)
        near_card(topology, &cards[i], &allowed, &sets[i]);
    hwloc_topology_destroy(topology);
    return done;
}

extern const struct binding_plugin accel_binding_plugin;
const struct binding_plugin accel_binding_plugin = {choose};
