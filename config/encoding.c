#include "config/encoding.h"

#include <errno.h>
#include <iconv.h>
#include <string.h>

#include "config/base/files.h"

/* UTF-32LE's mark begins with UTF-16LE's, so it comes first. */
static const struct mark {
    const char *bytes;
    size_t size;
    const char *encoding; /* NULL for UTF-8 */
} marks[] = {{"\xFF\xFE\0\0", 4, "UTF-32LE"}, {"\0\0\xFE\xFF", 4, "UTF-32BE"},
             {"\xFF\xFE", 2, "UTF-16LE"},     {"\xFE\xFF", 2, "UTF-16BE"},
             {"\xEF\xBB\xBF", 3, NULL},       {"", 0, NULL}};

static int convert(const char *encoding, const char *data, size_t size, struct buffer *out,
                   struct fault *fault) {
    size_t room = 2 * size;
    char *in = (char *)data, *next = buffer_extend(out, room);
    if (!next)
        return fail(fault, "out of memory");
    iconv_t converter = iconv_open("UTF-8", encoding);
    if ((intptr_t)converter == -1)
        return fail(fault, "this system cannot read %s; save the file as UTF-8", encoding);
    size_t converted = iconv(converter, &in, &size, &next, &room);
    iconv_close(converter);
    if (converted == (size_t)-1)
        return fail(fault, "the file begins like %s but is not; save it as UTF-8", encoding);
    buffer_truncate(out, out->size - room);
    return 0;
}

static int unify_line_ends(const char *data, size_t size, struct buffer *text,
                           struct fault *fault) {
    if (memchr(data, '\0', size))
        return fail(fault, "the file holds NUL bytes, so it is not text, or is UTF-16 without a "
                           "byte-order mark; save it as UTF-8");
    if (memchr(data, '\x1A', size))
        return fail(fault, "the file holds a ^Z, which DOS put at a file's end; remove it");
    if (memmem(data, size, "\r\r\n", 3))
        return fail(fault, "a line ends in CR CR LF, as after converting a file to CRLF twice; "
                           "save it with LF or CRLF");
    buffer_puts(text, "");
    for (size_t i = 0; i < size; i++)
        if (data[i] != '\r')
            buffer_append(text, &data[i], 1);
        else if (i + 1 == size || data[i + 1] != '\n')
            buffer_puts(text, "\n");
    return text->failed ? fail(fault, "out of memory") : 0;
}

int encoding_normalise(const char *data, size_t size, struct buffer *text, struct fault *fault) {
    const struct mark *mark = marks;
    while (size < mark->size || memcmp(data, mark->bytes, mark->size) != 0)
        mark++;
    data += mark->size;
    size -= mark->size;
    if (!mark->encoding)
        return unify_line_ends(data, size, text, fault);
    struct buffer narrow = {0};
    int result = convert(mark->encoding, data, size, &narrow, fault);
    if (result == 0)
        result = unify_line_ends(narrow.data, narrow.size, text, fault);
    buffer_free(&narrow);
    return result;
}

int encoding_read_file(const char *path, size_t limit, struct buffer *text, struct fault *fault) {
    struct buffer bytes = {0};
    int result = file_read(path, limit, &bytes);
    if (result == 0)
        result = encoding_normalise(buffer_text(&bytes), bytes.size, text, fault);
    else if (errno == EFBIG)
        fault_set(fault, "it is over %zu KiB", limit / 1024);
    else
        fault_set(fault, "%s", strerror(errno));
    buffer_free(&bytes);
    return result;
}
