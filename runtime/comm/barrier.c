#include "runtime/comm/barrier.h"

#include "config/base/clock.h"
#include "runtime/protocol/result.h"

/* A few times the cost of sleeping and being woken. */
enum { SPIN_NS = 200000, SPINS_PER_LOOK = 64 };

#ifdef __x86_64__
#define relax() __builtin_ia32_pause()
#else
#define relax() atomic_signal_fence(memory_order_seq_cst)
#endif

static uint64_t target(const struct barrier *barrier) {
    return barrier->entered * (uint64_t)barrier->link->members.local_count;
}

static bool is_open(const struct barrier *barrier) {
    return atomic_load(&barrier->counts->arrivals) >= target(barrier);
}

bool barrier_arrive(struct barrier *barrier) {
    barrier->entered++;
    if (atomic_fetch_add(&barrier->counts->arrivals, 1) + 1 < target(barrier))
        return false;
    if (atomic_load(&barrier->counts->sleepers) > 0)
        board_ring(barrier->link->board);
    return true;
}

static bool spin_until_open(const struct barrier *barrier) {
    for (int64_t since = 0;;) {
        for (int spin = 0; spin < SPINS_PER_LOOK; spin++) {
            if (is_open(barrier))
                return true;
            relax();
        }
        int64_t now = clock_now_ns();
        since = since ? since : now;
        if (now - since >= SPIN_NS)
            return false;
    }
}

static bool sleep_until_open(struct barrier *barrier) {
    struct board *board = barrier->link->board;
    /* Announced before the last look, so that the last to arrive either sees a sleeper or
     * is seen. */
    atomic_fetch_add(&barrier->counts->sleepers, 1);
    for (;;) {
        uint32_t heard = atomic_load(&board->bell);
        if (is_open(barrier) || link_interrupted(barrier->link) || barrier->cancelled)
            break;
        board_sleep(board, heard);
    }
    atomic_fetch_sub(&barrier->counts->sleepers, 1);
    return is_open(barrier);
}

int barrier_await(struct barrier *barrier, bool may_spin, struct fault *fault) {
    bool spins = may_spin && barrier->link->members.local_count <= barrier->link->cores;
    return (spins && spin_until_open(barrier)) || sleep_until_open(barrier) ? 0
                                                                            : fail_aborted(fault);
}

void barrier_cancel(struct barrier *barrier) {
    barrier->cancelled = true;
    board_ring(barrier->link->board);
}
