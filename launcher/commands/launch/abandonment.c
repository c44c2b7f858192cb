#include "launcher/commands/launch/abandonment.h"

#include "launcher/coordinator/allocation.h"
#include "launcher/coordinator/lease_file.h"
#include "launcher/policy/follower.h"

/* The job may live on, or be about to get a successor. So the lease is watched for as long as any
 * candidate would wait, and then ended, which only one launcher can do. */
static bool end_lease(int folder) {
    struct lease lease;
    if (lease_read(folder, &lease) < 0 || lease.term == 0)
        return true;
    if (lease.state == LEASE_ENDED ||
        lease_has_heartbeat(folder, &lease, follower_longest_patience_ns(lease.timeout_ns)))
        return false;
    lease.status = EXIT_FAILURE;
    return lease_end(folder, lease);
}

static void settle(struct errand *errand) {
    struct abandonment *abandonment = (struct abandonment *)errand;
    int folder = abandonment->folder_fd;
    if (allocation_has_lost_script(abandonment->plan) && (folder < 0 || end_lease(folder)))
        allocation_abandon(abandonment->plan, folder, abandonment->was_stopped);
    close_fd(&abandonment->folder_fd);
}

static void on_settled(struct errand *errand) {
    ((struct abandonment *)errand)->is_under_way = false;
}

void abandonment_begin(struct abandonment *abandonment, struct errands *errands) {
    abandonment->errand = (struct errand){.work = settle, .done = on_settled};
    abandonment->is_under_way = true;
    errand_run(errands, &abandonment->errand);
}
