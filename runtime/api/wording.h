/* Messages in the words of the language that the program is written in. See accel_reword. */
#pragma once

#include "config/base/fault.h"

void reword(struct fault *fault);
