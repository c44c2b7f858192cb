/* accel-stack PID[:THREAD]...: prints symbolised stacks for accel-launch.
 *
 * It is a process of its own because reading debug information can take seconds and hundreds of
 * megabytes. Each stack is a line "= PID", then a line per frame. A named thread is one that has
 * crashed, and its signal handlers' frames are left out. */
#include <elfutils/libdwfl.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include "config/base/files.h"
#include "launcher/commands/stack/python.h"

enum { MOST_FRAMES = 64, SHOWN_FRAMES = 24 };

struct stack {
    Dwarf_Addr addresses[MOST_FRAMES];
    size_t count;
    size_t interrupted; /* the outermost frame that a signal interrupted */
};

static int add_frame(Dwfl_Frame *frame, void *argument) {
    struct stack *stack = argument;
    Dwarf_Addr address = 0;
    bool interrupted = false;
    if (stack->count == MOST_FRAMES || !dwfl_frame_pc(frame, &address, &interrupted))
        return DWARF_CB_ABORT;
    if (interrupted)
        stack->interrupted = stack->count;
    /* A return address belongs to the line after the call. */
    stack->addresses[stack->count++] = address - !interrupted;
    return DWARF_CB_OK;
}

/* False for main, above which there is only the C library's start-up. */
static bool print_frame(Dwfl *process, Dwarf_Addr address) {
    Dwfl_Module *module = dwfl_addrmodule(process, address);
    if (!module) {
        printf("0x%llx\n", (unsigned long long)address);
        return true;
    }
    Dwarf_Addr start = 0;
    const char *object = dwfl_module_info(module, NULL, &start, NULL, NULL, NULL, NULL, NULL);
    const char *function = dwfl_module_addrname(module, address);
    Dwfl_Line *source = dwfl_module_getsrc(module, address);
    int line = 0;
    const char *file = source ? dwfl_lineinfo(source, NULL, &line, NULL, NULL, NULL) : NULL;
    /* Without the symbol's version, as in "pause@GLIBC_2.2.5". */
    int size = function ? (int)min_u64(strcspn(function, "@"), 200) : 0;
    if (function && file)
        printf("%.*s at %s:%d\n", size, function, path_last_part(file), line);
    else if (function)
        printf("%.*s in %s\n", size, function, path_last_part(object));
    else
        printf("%s+0x%llx\n", path_last_part(object), (unsigned long long)(address - start));
    return !function || strcmp(function, "main") != 0;
}

/* Returns why it could not, or NULL. libdw would stop the thread with SIGSTOP, and wait for ever if
 * a SIGCONT cancelled that, as the launcher's may when it wakes a worker. */
static const char *unwind(Dwfl *process, pid_t pid, pid_t thread, struct stack *stack) {
    int status = 0;
    if (ptrace(PTRACE_SEIZE, thread, NULL, NULL) < 0 ||
        ptrace(PTRACE_INTERRUPT, thread, NULL, NULL) < 0 || waitpid(thread, &status, __WALL) < 0)
        return strerror(errno);
    if (process && dwfl_linux_proc_report(process, pid) == 0 &&
        dwfl_report_end(process, NULL, NULL) == 0 &&
        dwfl_linux_proc_attach(process, pid, true) == 0)
        dwfl_getthread_frames(process, thread, add_frame, stack);
    /* A signal may have stopped it before we did, and must not be lost. */
    long signal = WIFSTOPPED(status) && status >> 16 == 0 ? WSTOPSIG(status) : 0;
    ptrace(PTRACE_DETACH, thread, NULL, signal);
    return stack->count > 0 ? NULL : dwfl_errmsg(-1);
}

static void print_stack(pid_t pid, pid_t thread) {
    static const Dwfl_Callbacks callbacks = {.find_elf = dwfl_linux_proc_find_elf,
                                             .find_debuginfo = dwfl_standard_find_debuginfo};
    printf("= %d\n", (int)pid);
    if (!thread)
        python_print_frames(pid);
    struct stack stack = {0};
    Dwfl *process = dwfl_begin(&callbacks);
    const char *why_not = unwind(process, pid, thread ? thread : pid, &stack);
    if (why_not)
        printf("(cannot be read: %s)\n", why_not);
    size_t first = thread ? stack.interrupted : 0;
    bool more = true;
    for (size_t i = first; more && i < min_u64(stack.count, first + SHOWN_FRAMES); i++)
        more = print_frame(process, stack.addresses[i]);
    if (more && stack.count > first + SHOWN_FRAMES)
        puts("...");
    fflush(stdout);
    dwfl_end(process);
}

int main(int argc, char **argv) {
    for (int i = 1; i < argc; i++) {
        char *rest = NULL;
        pid_t pid = (pid_t)strtol(argv[i], &rest, 10);
        print_stack(pid, *rest == ':' ? (pid_t)strtol(rest + 1, NULL, 10) : 0);
    }
    return 0;
}
