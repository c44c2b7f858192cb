/* A live Python worker's frames. Only Python can print those, so accel's package has faulthandler
 * write them, on a signal, to a file in memory. The file's name tells which signal that is. */
#pragma once

#include <sys/types.h>

/* Prints nothing for a process that has no such file. */
void python_print_frames(pid_t pid);
