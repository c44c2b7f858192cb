/* What the worker of `accel-config test` tells that command: one line on stdout. After the mark
 * come the fields, with tabs between them. */
#pragma once

#define SELF_TEST_MARK "accel-self-test\t"

enum self_test_field {
    SELF_TEST_VERDICT,
    SELF_TEST_NODE,
    SELF_TEST_NODES,
    SELF_TEST_PACE,       /* in bytes per second */
    SELF_TEST_USUAL_PACE, /* that of the other devices of its kind, or 0 if there are none */
    SELF_TEST_HOST,
    SELF_TEST_DEVICE, /* "CPU" or "GPU 3" */
    SELF_TEST_DETAIL, /* what is wrong, or else a GPU's model */
    SELF_TEST_FIELD_COUNT,
};

/* The first run ends with "saved", and the one that resumes it with "sound" or "slow". */
#define SELF_TEST_SAVED "saved"
#define SELF_TEST_SOUND "sound"
#define SELF_TEST_SLOW "slow"
#define SELF_TEST_WRONG "wrong"
