#include "runtime/protocol/board.h"

#include <limits.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "config/base/files.h"

static size_t board_size(int workers) {
    return sizeof(struct board) + (size_t)workers * sizeof(struct status_page);
}

int board_create(int workers) {
    int fd = memfd_create("accel-board", MFD_CLOEXEC);
    if (fd >= 0 && ftruncate(fd, (off_t)board_size(workers)) < 0)
        close_fd(&fd);
    return fd;
}

struct board *board_map(int fd, int workers) {
    void *memory = mmap(NULL, board_size(workers), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    return memory == MAP_FAILED ? NULL : memory;
}

void board_unmap(struct board *board, int workers) {
    if (board)
        munmap(board, board_size(workers));
}

void board_ring(struct board *board) {
    atomic_fetch_add(&board->bell, 1);
    syscall(SYS_futex, &board->bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

void board_sleep(struct board *board, uint32_t heard) {
    syscall(SYS_futex, &board->bell, FUTEX_WAIT, heard, NULL, NULL, 0);
}

const char *phase_name(enum phase phase) {
    static const char *const names[PHASE_COUNT] = {"start-up",   "data",       "compute",
                                                   "waiting",    "exchange",   "update",
                                                   "checkpoint", "evaluation", "after the loop"};
    return (unsigned)phase < PHASE_COUNT ? names[phase] : "unknown";
}
