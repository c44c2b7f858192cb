/* The launcher's own signals. They are blocked and read from a descriptor, not caught as libuv
 * would, since it matters who sent one, and since the workers must inherit what `nohup` has
 * ignored. */
#pragma once

#include <signal.h>
#include <stdbool.h>

/* Before any thread starts. `for_workers` is the mask that they are to have. Returns a signalfd, or
 * -1 with errno set. */
int signals_open(sigset_t *for_workers);
bool signals_is_ignored(int signal);
/* Stops this process by that signal, so that the shell reports it as usual, until it is continued.
 */
void signals_suspend(int signal);
