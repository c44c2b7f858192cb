#include "launcher/commands/ctl/lines.h"

#include <errno.h>
#include <stdlib.h>

#include "config/base/files.h"

struct lines lines_of(const char *folder, const char *name) {
    FILE *file = fopen(path_join(folder, name).text, "re");
    return (struct lines){.file = file, .error = file ? 0 : errno};
}

bool lines_next(struct lines *lines) {
    json_decref(lines->object);
    lines->object = NULL;
    ssize_t size = lines->file ? getline(&lines->text, &lines->room, lines->file) : 0;
    if (size > 0 && lines->text[size - 1] == '\n')
        return true;
    if (lines->file && !feof(lines->file))
        lines->error = errno;
    if (lines->file)
        fclose(lines->file);
    free(lines->text);
    *lines = (struct lines){.error = lines->error};
    return false;
}

json_t *lines_next_object(struct lines *lines) {
    while (lines_next(lines))
        if ((lines->object = json_loads(lines->text, JSON_ALLOW_NUL, NULL)))
            return lines->object;
    return NULL;
}
