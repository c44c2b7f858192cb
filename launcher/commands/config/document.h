/* A configuration file that is being edited. Lines that are not changed stay as they are, comments
 * and all, and nothing reaches the disk before document_save. */
#pragma once

#include "config/base/files.h"
#include "config/settings.h"

struct document {
    struct path path;
    bool exists;
    struct buffer text;
    struct settings settings; /* of the text alone */
};

/* `named` is NULL for the file that accel-launch would read, or else the user's own. Call
 * document_free even if it fails. */
int document_open(struct document *document, const char *named, struct fault *fault);
void document_free(struct document *document);

/* NULL if the file does not set it. */
const char *document_get(const struct document *document, enum setting_id id);
/* `name` is "section.key"; a NULL `value` removes it. A rival setting is removed. On failure the
 * document is as it was. */
int document_set(struct document *document, const char *name, const char *value,
                 struct fault *fault);
/* What only the whole can show. */
int document_check(const struct document *document, struct fault *fault);
/* Replaces the file in one step. */
int document_save(const struct document *document, struct fault *fault);

/* The setting's help as comment lines. */
void document_describe(enum setting_id id, struct buffer *out);
