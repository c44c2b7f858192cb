#include "runtime/comm/mpi/plugin/plugin.h"

#include <mpi.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

#include "config/base/clock.h"

#define LARGEST_PIECE (UINT64_C(1) << 30)
/* Past this a peer is computing rather than sending, so we poll ever more rarely. */
#define SPIN_NS (200 * INT64_C(1000))
#define LONGEST_NAP_NS (200 * INT64_C(1000))

/* Held around every call of MPI's, and given up between two polls. That asks no more of MPI than
 * MPI_THREAD_SERIALIZED, which all its networks support. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static MPI_Datatype unit; /* since MPI counts in int */
static MPI_Comm first;    /* that was opened */
static bool we_initialised;

static bool is_initialised(void) {
    int initialised = 0;
    MPI_Initialized(&initialised);
    return initialised;
}

static bool is_programs_own(void) {
    return is_initialised() && !we_initialised;
}

static bool succeeded(int code, struct mpi_request *request) {
    char text[MPI_MAX_ERROR_STRING];
    int size = 0;
    if (code != MPI_SUCCESS && MPI_Error_string(code, text, &size) == MPI_SUCCESS)
        snprintf(request->error, sizeof request->error, "%.250s", text);
    return code == MPI_SUCCESS;
}

/* `code` is that of starting them. */
static bool complete(int code, MPI_Request *pending, int count, struct mpi_request *request) {
    int64_t began = clock_now_ns();
    for (int done = 0; code == MPI_SUCCESS && !atomic_load(request->aborted);) {
        code = MPI_Testall(count, pending, &done, MPI_STATUSES_IGNORE);
        if (done)
            return succeeded(code, request);
        int64_t waited = clock_now_ns() - began;
        struct timespec nap =
            timespec_from_ns(waited / 100 < LONGEST_NAP_NS ? waited / 100 : LONGEST_NAP_NS);
        pthread_mutex_unlock(&lock);
        if (waited < SPIN_NS)
            sched_yield();
        else
            nanosleep(&nap, NULL);
        pthread_mutex_lock(&lock);
    }
    succeeded(code, request);
    return false;
}

static bool initialise(struct mpi_request *request) {
    int provided = MPI_THREAD_SERIALIZED;
    we_initialised = !is_initialised();
    if (we_initialised &&
        !succeeded(MPI_Init_thread(NULL, NULL, MPI_THREAD_SERIALIZED, &provided), request))
        return false;
    if (provided < MPI_THREAD_SERIALIZED) {
        snprintf(request->error, sizeof request->error, "it lacks MPI_THREAD_SERIALIZED");
        return false;
    }
    return succeeded(MPI_Type_contiguous(TRANSPORT_UNIT_BYTES, MPI_BYTE, &unit), request) &&
           succeeded(MPI_Type_commit(&unit), request);
}

static bool open_communicator(struct mpi_request *request) {
    static MPI_Comm world; /* MPI may write to it after an aborted wait has returned */
    MPI_Request pending;
    if ((!first && !initialise(request)) ||
        !complete(MPI_Comm_idup(MPI_COMM_WORLD, &world, &pending), &pending, 1, request))
        return false;
    request->communicator = world;
    first = first ? first : world;
    return succeeded(MPI_Comm_set_errhandler(world, MPI_ERRORS_RETURN), request) &&
           succeeded(MPI_Comm_rank(world, &request->rank), request) &&
           succeeded(MPI_Comm_size(world, &request->size), request);
}

static bool in_pieces(struct mpi_request *request) {
    MPI_Comm world = request->communicator;
    for (uint64_t at = 0; at < request->bytes; at += LARGEST_PIECE) {
        char *data = (char *)request->data + at;
        int bytes = (int)min_u64(LARGEST_PIECE, request->bytes - at);
        MPI_Request pending;
        int code = request->operation == NETWORK_BROADCAST
                       ? MPI_Ibcast(data, bytes, MPI_BYTE, request->rank, world, &pending)
                       : MPI_Iallreduce(MPI_IN_PLACE, data, bytes / (int)sizeof(float), MPI_FLOAT,
                                        MPI_SUM, world, &pending);
        if (!complete(code, &pending, 1, request))
            return false;
    }
    return true;
}

static bool transfer_all(struct mpi_request *request) {
    MPI_Comm world = request->communicator;
    MPI_Request *pending = calloc(request->transfer_count + 1, sizeof(MPI_Request));
    int code = pending ? MPI_SUCCESS : MPI_ERR_NO_MEM;
    for (size_t i = 0; code == MPI_SUCCESS && i < request->transfer_count; i++) {
        const struct transfer *one = &request->transfers[i];
        int units = (int)(one->bytes / TRANSPORT_UNIT_BYTES);
        code = one->sending ? MPI_Isend(one->data, units, unit, one->peer, 0, world, &pending[i])
                            : MPI_Irecv(one->data, units, unit, one->peer, 0, world, &pending[i]);
    }
    bool done = complete(code, pending, (int)request->transfer_count, request);
    free((void *)pending);
    return done;
}

static bool dispatch(struct mpi_request *request) {
    MPI_Request pending;
    switch (request->operation) {
    case NETWORK_OPEN:
        return open_communicator(request);
    case NETWORK_ALL_GATHER:
        return complete(MPI_Iallgather(MPI_IN_PLACE, 0, unit, request->data,
                                       (int)(request->bytes / TRANSPORT_UNIT_BYTES), unit,
                                       request->communicator, &pending),
                        &pending, 1, request);
    case NETWORK_BROADCAST:
    case NETWORK_ALL_REDUCE:
        return in_pieces(request);
    case NETWORK_TRANSFER:
        return transfer_all(request);
    case NETWORK_CLOSE:
        break;
    }
    return !we_initialised || request->communicator != first || succeeded(MPI_Finalize(), request);
}

static bool carry_out(struct mpi_request *request) {
    pthread_mutex_lock(&lock);
    bool done = dispatch(request);
    pthread_mutex_unlock(&lock);
    return done;
}

__attribute__((visibility("default"))) extern const struct mpi_plugin accel_mpi_plugin;
const struct mpi_plugin accel_mpi_plugin = {is_programs_own, carry_out};
