#!/bin/sh
# Includes run one way. A folder may include only itself and those before it in its list. The
# launcher may also include the three that it shares with the runtime, and config nothing of either.
# The agent and the coordinator know nothing of each other, and are opaque to the commands.
set -eu
runtime="include protocol math store device state comm gradients metrics recovery api preload self_test"
launcher="base system net plan policy protocol report agent coordinator commands"
shared="include protocol store"
public="agent/agent.h coordinator/coordinator.h coordinator/office.h coordinator/lease_file.h
        coordinator/allocation.h"

grep -rnE --include='*.c' --include='*.h' --include='*.cu' '^#include "(runtime|launcher)/' \
    config runtime launcher |
    awk -F'[:"]' -v runtime="$runtime" -v launcher="$launcher" -v shared="$shared" \
        -v public="$(echo "$public" | tr '\n' ' ')" '
    BEGIN {
        for (i = split(runtime, names, " "); i > 0; i--) height["runtime/" names[i]] = i
        for (i = split(launcher, names, " "); i > 0; i--) height["launcher/" names[i]] = i
        for (i = split(shared, names, " "); i > 0; i--) is_shared["runtime/" names[i]] = 1
        for (i = split(public, names, " "); i > 0; i--) is_public["launcher/" names[i]] = 1
    }
    {
        split($1, a, "/")
        split($4, b, "/")
        from = a[1] "/" a[2]
        to = b[1] "/" b[2]
        if (a[1] != b[1])
            allowed = a[1] == "launcher" && to in is_shared
        else if (from != to && (b[2] == "agent" || b[2] == "coordinator"))
            allowed = a[2] == "commands" && $4 in is_public
        else
            allowed = from in height && to in height && height[to] <= height[from]
        if (!allowed) {
            printf "%s:%s: may not include %s; see scripts/check-includes.sh\n", $1, $2, $4
            failed = 1
        }
    }
    END { exit failed }' >&2
