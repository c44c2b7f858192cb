/* A status in Prometheus's text exposition format. */
#pragma once

#include <jansson.h>

/* Every sample is labelled with `folder`. `status` is as `accel-ctl status --json` prints it. */
void prometheus_print(const char *folder, const json_t *status);
