/* Puts one file of a checkpoint into a folder. Each function counts its bytes on the page, and adds
 * the file's record to `files`. */
#pragma once

#include "runtime/protocol/board.h"
#include "runtime/store/snapshot.h"

/* Writes and syncs it. */
int part_write(struct part *part, const char *folder, struct status_page *page, json_t *files,
               struct fault *fault);
/* Makes it a hard link to `earlier`, if that file has exactly the part's bytes. */
bool part_link(struct part *part, const char *earlier, const char *folder, struct status_page *page,
               json_t *files);

/* Writes and syncs a small file that does not exist yet. */
int text_write(const char *path, const struct buffer *text, struct fault *fault);
