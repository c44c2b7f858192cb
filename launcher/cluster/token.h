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

/* Otherwise it is the file's, which each machine makes for itself unless they share its folder. */
bool token_is_given(void);

/* From ACCEL_TOKEN, or else from the token file, which is made if it does not exist. */
int token_load(const struct settings *settings, struct buffer *token, struct fault *fault);
