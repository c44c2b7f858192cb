/* The runtime's signal handlers. They only set flags, which are read between steps, so a signal may
 * come any number of times. A signal that the program handles or ignores is left to it: the
 * launcher's stop and save requests also arrive through the board. */
#pragma once

#include <stdbool.h>

/* USR1. It stays caught for good, or one that comes late would kill a worker that has finished. */
void signals_catch_save(int signal);

/* INT and TERM. Without a launcher to do it, a second INT ends the process. */
void signals_catch_stop(bool alone);
void signals_release_stop(void);

/* 0 if none has come. */
int signals_stop_signal(void);
bool signals_take_save_request(void);

/* For accel_exit_status: the signal on which all ranks agreed to stop, or 0. */
void signals_set_agreed(int signal);
int signals_agreed(void);
