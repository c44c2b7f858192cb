/* Lists of machines in Slurm's notation: "a,b[008-010,12],r[0-1]n[1-2]". */
#pragma once

#include "config/base/buffer.h"
#include "config/base/fault.h"

enum { MOST_HOSTS = 65536, LONGEST_HOST = 255 };

struct hostlist {
    struct buffer names; /* each ends with a NUL */
    int count;
};

/* Appends the hosts, which commas or blanks separate. The caller frees `names`. */
int hostlist_expand(struct hostlist *hosts, const char *text, struct fault *fault);
/* Adds the first word of each line, as in MPI's host files. */
int hostlist_read(struct hostlist *hosts, const char *path, struct fault *fault);
