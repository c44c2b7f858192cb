/* The shared run folder: leases, the fence, and the newest checkpoint. Each operation is atomic. */
#include "tests/unit/simulated.h"

int64_t sim_disk_due_ns(struct launcher *l) {
    struct cluster *c = l->cluster;
    int64_t from = c->now > l->disk_stalls_until_ns ? c->now : l->disk_stalls_until_ns;
    return from + roll(c, 3) * TURN_NS;
}

bool sim_link(struct cluster *c, const struct lease_file *file) {
    if (file->lease.term <= c->term)
        return false;
    require(c, ++c->term < MOST_TERMS, "terms without end");
    require(c, file->lease.instance != c->ended_instance, "a verdict or a term after the verdict");
    if (file->lease.state == LEASE_ENDED)
        c->ended_instance = file->lease.instance;
    sim_rewrite(c, file);
    return true;
}

void sim_rewrite(struct cluster *c, const struct lease_file *file) {
    struct lease_file *stored = &c->files[file->lease.term];
    bool can_publish = stored->can_publish;
    *stored = *file;
    stored->can_publish = can_publish;
    stored->written_ns = c->now;
}

void sim_fence(struct cluster *c, uint64_t term) {
    require(c, term >= c->fenced_below || !c->files[term].can_publish, "a term escapes the fence");
    c->fenced_below = max_u64(c->fenced_below, term);
    for (uint64_t earlier = 1; earlier < term; earlier++)
        c->files[earlier].can_publish = false;
}

/* Rank 0 opens the run, and adopts a rescue that was left aside. */
void sim_resume(struct cluster *c, struct gang *gang) {
    gang->step = max_u64(c->committed, c->rescued);
    if (!c->files[gang->term].can_publish)
        return;
    require(c, !c->publisher || !c->files[c->publisher->term].can_publish,
            "two publishers at once");
    c->publisher = gang;
    c->committed = gang->step;
}

bool sim_commit(struct cluster *c, struct gang *gang) {
    if (!c->files[gang->term].can_publish) {
        c->tallies[FENCED_COMMITS]++;
        return false;
    }
    require(c, c->publisher == gang, "a commit beside another publisher");
    require(c, gang->step >= c->committed, "a commit is lost");
    c->committed = gang->step;
    return true;
}
