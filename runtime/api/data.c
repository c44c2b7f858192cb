/* The fingerprint of a program's data. It joins the environment, so that a resume and a
 * replacement compare it as they do the rest of that. */
#include <inttypes.h>

#include "runtime/api/run.h"
#include "runtime/recovery/environment.h"
#include "runtime/store/checksum.h"

accel_result accel_fingerprint_data(accel_run *run, const void *data, uint64_t bytes) {
    int result = run_expect(run, RUN_OPENED, __func__);
    if (result < 0)
        return result;
    if (!data && bytes > 0)
        return run_refuse(run, "%s was given NULL for its data", __func__);
    run->checks.data = XXH3_64bits_withSeed(data ? data : "", bytes, run->checks.data);
    run->checks.has_data = true;
    run->environment = run->environment ? run->environment : json_object();
    if (json_object_set_new(run->environment, DATA_FINGERPRINT,
                            json_sprintf("%016" PRIx64, run->checks.data)) < 0)
        return run_record(run, fail_memory(&run->fault));
    return ACCEL_OK;
}

int run_compare_data(accel_run *run) {
    struct collective *collective = &run->group.collective;
    buffer_append(collective_prepare(collective, (struct call){.kind = CALL_START}),
                  &run->checks.data, run->checks.has_data ? sizeof run->checks.data : 0);
    int result = collective_all_gather(collective, &run->fault);
    for (int rank = 1;
         result == 0 && run->link.rank == 0 && run->checks.has_data && rank < run->link.workers;
         rank++) {
        uint64_t size = 0;
        const uint64_t *theirs = collective_part(collective, rank, &size);
        if (size == 0 || *theirs == run->checks.data)
            continue;
        link_warn(&run->link, WARNING_OF_DATA,
                  "the data set differs between ranks 0 and %d, so the result will depend on the "
                  "workers, and samples that one rank holds out may be trained on by another; give "
                  "every rank the same data, and seed any split or shuffle",
                  rank);
        break;
    }
    return result;
}
