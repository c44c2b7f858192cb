/* All that the runtime does in a program that never calls it: line-buffered output, and on a crash
 * a pause while the launcher reads the stack. Only the shared library contains this file. */
#include <link.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "config/base/words.h"
#include "runtime/api/signals.h"
#include "runtime/protocol/protocol.h"

enum { LONGEST_PAUSE_MS = 10000 };

static char address[128];
static char signal_stack[64 * 1024]; /* so that a stack overflow is reported too */

static void on_crash(int signal) {
    int rank = 0, fd = link_connect(address, &rank);
    if (fd >= 0) {
        struct link_header crash = {.kind = LINK_CRASHED,
                                    .rank = rank,
                                    .code = signal,
                                    .number = (uint64_t)syscall(SYS_gettid)};
        struct pollfd closed = {.fd = fd, .events = POLLIN};
        if (link_send(fd, crash, NULL, 0, NULL) == 0)
            poll(&closed, 1, LONGEST_PAUSE_MS);
        close(fd);
    }
    /* Not SA_RESETHAND: another handler may have chained to this one. */
    sigaction(signal, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
    raise(signal);
}

static void watch_for_crashes(void) {
    static const int crashes[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};
    stack_t stack;
    if (sigaltstack(NULL, &stack) == 0 && (stack.ss_flags & SS_DISABLE))
        sigaltstack(&(stack_t){.ss_sp = signal_stack, .ss_size = sizeof signal_stack}, NULL);
    struct sigaction action = {.sa_handler = on_crash, .sa_flags = SA_ONSTACK}, current;
    sigfillset(&action.sa_mask);
    for (size_t i = 0; i < COUNT_OF(crashes); i++)
        if (sigaction(crashes[i], NULL, &current) == 0 && current.sa_handler == SIG_DFL)
            sigaction(crashes[i], &action, NULL);
}

/* The launcher gives both streams pipes and names stdout's. A stdout that the program's shell has
 * redirected keeps its buffering, or every filter in a pipeline would slow to a line at a time. */
static bool writes_to_launcher(void) {
    const char *pipe = getenv(OUTPUT_VARIABLE);
    struct stat status;
    return pipe && fstat(STDOUT_FILENO, &status) == 0 && S_ISFIFO(status.st_mode) &&
           status.st_ino == strtoull(pipe, NULL, 10);
}

/* Looks at the first object only, which is the program: 1 if it links the runtime, else 2. */
static int links_runtime(struct dl_phdr_info *object, size_t size, void *unused) {
    (void)size, (void)unused;
    const ElfW(Dyn) *entries = NULL;
    for (size_t i = 0; i < object->dlpi_phnum; i++)
        if (object->dlpi_phdr[i].p_type ==
            PT_DYNAMIC) /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
            entries = (const ElfW(Dyn) *)(object->dlpi_addr + object->dlpi_phdr[i].p_vaddr);
    ElfW(Addr) strings = 0;
    for (const ElfW(Dyn) *entry = entries; entry && entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_STRTAB) /* only some loaders relocate it */
            strings =
                entry->d_un.d_ptr + (entry->d_un.d_ptr < object->dlpi_addr ? object->dlpi_addr : 0);
    for (const ElfW(Dyn) *entry = entries; strings && entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_NEEDED && /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
            starts_with((const char *)(strings + entry->d_un.d_val), "libaccel.so"))
            return 1;
    return 2;
}

__attribute__((constructor)) static void on_load(void) {
    const char *link = getenv(LINK_VARIABLE);
    if (!link || !*link || strlen(link) >= sizeof address)
        return;
    memcpy(address, link, strlen(link) + 1);
    if (writes_to_launcher())
        setvbuf(stdout, NULL, _IOLBF, 0);
    watch_for_crashes();
    /* A request to save must not kill a trainer that is still loading its data. */
    if (dl_iterate_phdr(links_runtime, NULL) == 1)
        signals_catch_save(SIGUSR1);
}
