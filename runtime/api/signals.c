#include "runtime/api/signals.h"

#include <signal.h>
#include <stdatomic.h>
#include <stddef.h>

static atomic_int stop_signal, agreed_signal;
static atomic_bool save_requested, impatient;

static void set_handler(int signal, void (*expected)(int), void (*handler)(int)) {
    struct sigaction current;
    if (sigaction(signal, NULL, &current) == 0 && current.sa_handler == expected)
        sigaction(signal, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_RESTART}, NULL);
}

static void on_save(int signal) {
    (void)signal;
    atomic_store(&save_requested, true);
}

static void on_stop(int signal) {
    int none = 0;
    atomic_compare_exchange_strong(&stop_signal, &none, signal);
    if (signal == SIGINT && atomic_load(&impatient))
        set_handler(SIGINT, on_stop, SIG_DFL);
}

void signals_catch_save(int signal) {
    set_handler(signal, SIG_DFL, on_save);
}

void signals_catch_stop(bool alone) {
    atomic_store(&stop_signal, 0);
    atomic_store(&impatient, alone);
    set_handler(SIGINT, SIG_DFL, on_stop);
    set_handler(SIGTERM, SIG_DFL, on_stop);
}

void signals_release_stop(void) {
    set_handler(SIGINT, on_stop, SIG_DFL);
    set_handler(SIGTERM, on_stop, SIG_DFL);
}

int signals_stop_signal(void) {
    return atomic_load(&stop_signal);
}

bool signals_take_save_request(void) {
    return atomic_load(&save_requested) && atomic_exchange(&save_requested, false);
}

void signals_set_agreed(int signal) {
    atomic_store(&agreed_signal, signal);
}

int signals_agreed(void) {
    return atomic_load(&agreed_signal);
}
