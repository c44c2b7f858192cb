/* The secret that a job's launchers share. It never appears in a message, a log or a command line.
 */
#pragma once

#include "config/base/buffer.h"
#include "config/settings.h"

#define TOKEN_VARIABLE "ACCEL_TOKEN"

/* For a message about launchers whose tokens differ. */
#define TOKEN_ADVICE                                                                           \
    "set " TOKEN_VARIABLE " on every node to the same secret, such as one from `openssl rand " \
    "-hex 16`, or give them all the same token file"

enum token_source { TOKEN_GIVEN, TOKEN_READ, TOKEN_MADE };

/* From ACCEL_TOKEN, or else from the token file, which is made if it does not exist. Returns which
 * of these it was, or -1. */
int token_load(const struct settings *settings, struct buffer *token, struct fault *fault);
