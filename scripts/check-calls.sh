#!/bin/sh
# The object files that are named may not call each other in a loop. tsort names any that do.
set -eu
nm --portability --print-file-name --extern-only "$@" |
    awk '
    { sub(/:$/, "", $1) }
    $3 == "U" { wanted[$1 " " $2] = 1; next }
    { home[$2] = $1 }
    END {
        for (pair in wanted) {
            split(pair, parts, " ")
            if (parts[2] in home) print parts[1], home[parts[2]]
        }
    }' | tsort >/dev/null
