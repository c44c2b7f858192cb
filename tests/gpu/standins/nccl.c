/* libnccl.so.2. A message is a file in the folder that the id names. Every call is "in progress" at
 * first, and reaches the stream only once that has been seen to end. A dead peer is never noticed.
 */
#include <fcntl.h>
#include <nccl.h>
#include <string.h>
#include <unistd.h>

#include "tests/gpu/standins/standin.h"

enum { MOST_RANKS = 16, MOST_PARTS = 2 * MOST_RANKS, POLLS = 3 };

/* NOLINTBEGIN(misc-unused-parameters) */

struct part {
    char *data;
    size_t bytes;
    int peer;
    bool sending, adding, done;
    unsigned number;
};

struct batch {
    ncclComm_t comm;
    struct part parts[MOST_PARTS];
    int count;
    enum mischief mischief;
};

struct ncclComm {
    ncclUniqueId id;
    int rank, size, gpu, polls_left;
    _Atomic bool open;
    bool joining;
    _Atomic ncclResult_t error;
    unsigned sent[MOST_RANKS], received[MOST_RANKS];
    struct batch batch;
    cudaStream_t stream;
};

static _Thread_local bool grouping;
static _Thread_local ncclComm_t grouped;

struct name {
    char text[200];
};

static struct name file(ncclComm_t comm, const char *kind, int from, int to, unsigned number) {
    struct name name;
    snprintf(name.text, sizeof name.text, "%.128s/%s-%d-%d-%u", comm->id.internal, kind, from, to,
             number);
    return name;
}

static void post(ncclComm_t comm, const struct part *part) {
    struct name draft = file(comm, "draft", comm->rank, 0, 0);
    int fd = open(draft.text, O_WRONLY | O_CREAT | O_TRUNC, 0666);
    DEMAND(write(fd, part->data, part->bytes) == (ssize_t)part->bytes && close(fd) == 0);
    DEMAND(rename(draft.text, file(comm, "message", comm->rank, part->peer, part->number).text) ==
           0);
}

static bool fetch(ncclComm_t comm, const struct part *part) {
    struct name name = file(comm, "message", part->peer, comm->rank, part->number);
    int fd = open(name.text, O_RDONLY);
    if (fd < 0)
        return false;
    float *values = malloc(part->bytes + 1);
    DEMAND(values && read(fd, values, part->bytes + 1) == (ssize_t)part->bytes);
    for (size_t i = 0; part->adding && i < part->bytes / sizeof *values; i++)
        values[i] = ((float *)part->data)[i] + values[i];
    memcpy(part->data, values, part->bytes);
    free(values);
    close(fd);
    unlink(name.text);
    return true;
}

static bool run_batch(void *data) {
    struct batch *batch = data;
    ncclComm_t comm = batch->comm;
    if (!comm->open)
        return true;
    if (batch->mischief) {
        comm->error = batch->mischief == FAIL ? ncclSystemError : comm->error;
        return false;
    }
    for (int receiving = 0; receiving <= 1; receiving++) {
        for (struct part *part = batch->parts; part < batch->parts + batch->count; part++) {
            if (part->done || part->sending == receiving)
                continue;
            if (part->sending)
                post(comm, part);
            else if (!fetch(comm, part))
                return false;
            part->done = true;
        }
    }
    return true;
}

/* Real NCCL gives a thread that has no device the first one, and makes a context there. */
static void demand_usable(ncclComm_t comm) {
    DEMAND(comm->open && standin_current_gpu() == comm->gpu);
}

static void add_part(ncclComm_t comm, const void *data, size_t bytes, int peer, bool sending,
                     bool adding) {
    struct batch *batch = &comm->batch;
    demand_usable(comm);
    DEMAND(!comm->joining && comm->polls_left == 0 && !comm->error);
    DEMAND(peer >= 0 && peer < comm->size && bytes > 0 && standin_is_on_gpu(data, bytes));
    /* Unequal numbers of transfers per peer can deadlock real NCCL, but only in a large job. */
    for (int i = 0; i < batch->count; i++)
        DEMAND(batch->parts[i].peer != peer || batch->parts[i].sending != sending);
    batch->parts[batch->count++] = (struct part){(char *)data,
                                                 bytes,
                                                 peer,
                                                 sending,
                                                 adding,
                                                 false,
                                                 (sending ? comm->sent : comm->received)[peer]++};
}

static ncclResult_t submit(ncclComm_t comm, cudaStream_t stream, const char *function) {
    comm->stream = stream;
    comm->batch.comm = comm;
    comm->batch.mischief = standin_mischief(function);
    comm->polls_left = POLLS;
    return ncclInProgress;
}

ncclResult_t ncclGetVersion(int *version) {
    const char *given = getenv("STANDIN_NCCL_VERSION");
    *version = given ? (int)strtol(given, NULL, 10) : NCCL_VERSION(2, 19, 3);
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    snprintf(id->internal, sizeof id->internal, "nccl-XXXXXX");
    DEMAND(mkdtemp(id->internal));
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    DEMAND(size <= MOST_RANKS && config->size == sizeof *config && config->blocking == 0);
    /* It is never freed, since work that is still queued may refer to it. */
    ncclComm_t comm = *handle = malloc(sizeof *comm);
    DEMAND(comm);
    *comm = (struct ncclComm){id, rank, size, standin_current_gpu(), .open = true, .joining = true};
    ncclResult_t result = submit(comm, NULL, __func__);
    comm->error = comm->batch.mischief == FAIL ? ncclSystemError : ncclSuccess;
    /* An id serves once. */
    DEMAND(comm->batch.mischief ||
           close(open(file(comm, "joined", rank, 0, 0).text, O_CREAT | O_EXCL, 0666)) == 0);
    return result;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    demand_usable(comm);
    bool waiting = false;
    for (int rank = 0; comm->joining && rank < comm->size; rank++)
        waiting |= access(file(comm, "joined", rank, 0, 0).text, F_OK) < 0;
    comm->joining = waiting;
    if (comm->polls_left > 0 && --comm->polls_left == 0 && comm->batch.count > 0) {
        standin_enqueue(comm->stream, run_batch, &comm->batch, sizeof comm->batch);
        comm->batch.count = 0;
    }
    *state = comm->error ? comm->error : waiting || comm->polls_left ? ncclInProgress : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    demand_usable(comm);
    return submit(comm, NULL, __func__);
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    demand_usable(comm);
    comm->open = false;
    if (getenv("STANDIN_ABORT_RETURNS"))
        return ncclSuccess;
    /* As in NCCL before 2.26, it waits until all have called it; here, even those that have died.
     */
    close(open(file(comm, "aborted", comm->rank, 0, 0).text, O_CREAT, 0666));
    for (int rank = 0; rank < comm->size; rank++)
        while (access(file(comm, "aborted", rank, 0, 0).text, F_OK) < 0)
            usleep(1000);
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return "unhandled system error";
}

const char *ncclGetLastError(ncclComm_t comm) {
    return "an injected fault";
}

ncclResult_t ncclGroupStart(void) {
    grouping = true;
    grouped = NULL;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    DEMAND(grouping && grouped);
    grouping = false;
    return submit(grouped, grouped->stream, __func__);
}

static ncclResult_t add_to_group(ncclComm_t comm, const void *data, size_t count,
                                 ncclDataType_t type, int peer, bool sending, cudaStream_t stream) {
    DEMAND(grouping && (!grouped || grouped == comm) && type == ncclUint8 && stream);
    grouped = comm;
    comm->stream = stream;
    add_part(comm, data, count, peer, sending, false);
    return ncclSuccess;
}

ncclResult_t ncclSend(const void *data, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return add_to_group(comm, data, count, type, peer, true, stream);
}

ncclResult_t ncclRecv(void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return add_to_group(comm, data, count, type, peer, false, stream);
}

ncclResult_t ncclAllGather(const void *own, void *all, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    DEMAND(type == ncclUint8 && own == (char *)all + (size_t)comm->rank * count);
    for (int peer = 0; peer < comm->size; peer++) {
        add_part(comm, own, count, peer, true, false);
        add_part(comm, (char *)all + (size_t)peer * count, count, peer, false, false);
    }
    return submit(comm, stream, __func__);
}

ncclResult_t ncclBroadcast(const void *in, void *out, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
    DEMAND(type == ncclUint8);
    for (int peer = 0; comm->rank == root && peer < comm->size; peer++)
        add_part(comm, in, count, peer, true, false);
    add_part(comm, out, count, root, false, false);
    return submit(comm, stream, __func__);
}

/* From the last rank down, which is not the tree's order. */
ncclResult_t ncclAllReduce(const void *in, void *out, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
    DEMAND(type == ncclFloat32 && operation == ncclSum);
    for (int peer = comm->size - 1; peer >= 0; peer--) {
        add_part(comm, in, count * sizeof(float), peer, true, false);
        add_part(comm, out, count * sizeof(float), peer, false, peer < comm->size - 1);
    }
    return submit(comm, stream, __func__);
}

/* NOLINTEND(misc-unused-parameters) */
