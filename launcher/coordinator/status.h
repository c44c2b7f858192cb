/* The running job, as `accel-ctl status` gets it. */
#pragma once

#include "launcher/coordinator/term.h"

json_t *status_describe(const struct coordinator *coordinator);
