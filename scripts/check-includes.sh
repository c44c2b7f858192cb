#!/bin/sh
# Includes run one way. A folder of the runtime may include only itself and those before it in this
# list, the launcher only the three that it shares with the runtime, and config nothing of either.
set -eu
layers="include protocol math store device state comm gradients metrics recovery api preload self_test"
shared="include protocol store"

grep -rnE --include='*.c' --include='*.h' --include='*.cu' '^#include "(runtime|launcher)/' \
    config runtime launcher |
    awk -F'[:"]' -v layers="$layers" -v shared="$shared" '
    BEGIN {
        for (i = split(layers, names, " "); i > 0; i--) height[names[i]] = i
        for (i = split(shared, names, " "); i > 0; i--) is_shared[names[i]] = 1
    }
    {
        split($1, from, "/")
        split($4, to, "/")
        if (from[1] == "launcher")
            allowed = to[1] == "launcher" || to[2] in is_shared
        else
            allowed = from[1] == "runtime" && to[1] == "runtime" && from[2] in height &&
                to[2] in height && height[to[2]] <= height[from[2]]
        if (!allowed) {
            printf "%s:%s: may not include %s; see scripts/check-includes.sh\n", $1, $2, $4
            failed = 1
        }
    }
    END { exit failed }' >&2
