#include "runtime/recovery/environment.h"

#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "config/base/files.h"
#include "config/base/words.h"

enum { MOST_NAMED = 4 };

/* The build id in one of a loaded object's note segments, in hex. */
static void find_build_id(const char *notes, size_t size, size_t alignment, struct buffer *id) {
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= size;) {
        const ElfW(Nhdr) *note = (const ElfW(Nhdr) *)(notes + at);
        size_t body = round_up(at + sizeof *note + note->n_namesz, alignment);
        if (note->n_type == NT_GNU_BUILD_ID && body + note->n_descsz <= size)
            for (size_t i = 0; i < min_u64(note->n_descsz, 8); i++)
                buffer_printf(id, "%02x", (unsigned char)notes[body + i]);
        at = round_up(body + note->n_descsz, alignment);
    }
}

static int record_object(struct dl_phdr_info *object, size_t size, void *record) {
    (void)size;
    const char *name = *object->dlpi_name ? path_last_part(object->dlpi_name) : "the program";
    /* The kernel's clock page has no bearing, and our own sums are the same in every release. */
    if (strstr(name, "vdso") || starts_with(name, "libaccel."))
        return 0;
    struct buffer id = {0};
    for (size_t i = 0; i < object->dlpi_phnum && id.size == 0; i++) {
        const ElfW(Phdr) *segment = &object->dlpi_phdr[i];
        if (segment->p_type == PT_NOTE) /* NOLINTNEXTLINE(performance-no-int-to-ptr) */
            find_build_id((const char *)(object->dlpi_addr + segment->p_vaddr), segment->p_memsz,
                          segment->p_align == 8 ? 8 : 4, &id);
    }
    if (id.size > 0)
        json_object_set_new(record, name, json_string(id.data));
    buffer_free(&id);
    return 0;
}

static void record_processor(json_t *record) {
    static const char *const labels[] = {"\nmodel name", "\ncpu family", "\nmodel\t", "\nCPU part"};
    struct buffer info = {0}, processor = {0};
    file_read("/proc/cpuinfo", 1, &info); /* the first chunk describes the first processor */
    for (size_t i = 0; i < COUNT_OF(labels); i++) {
        const char *line = strstr(buffer_text(&info), labels[i]);
        const char *value = line ? strstr(line, ": ") : NULL;
        if (value)
            buffer_printf(&processor, "%s%.*s", processor.size ? "/" : "",
                          (int)strcspn(value + 2, "\n"), value + 2);
    }
    json_object_set_new(record, "the processor", json_string(buffer_text(&processor)));
    buffer_free(&info);
    buffer_free(&processor);
}

json_t *environment_record(void) {
    json_t *record = json_object();
    record_processor(record);
    const char *threads = getenv("OMP_NUM_THREADS");
    json_object_set_new(record, "OMP_NUM_THREADS", json_string(threads ? threads : "unset"));
    dl_iterate_phdr(record_object, record);
    return record;
}

void environment_compare(json_t *then, json_t *now, struct buffer *differences) {
    const char *what = NULL;
    json_t *was = NULL;
    size_t count = 0;
    json_object_foreach (then, what, was) {
        const json_t *is = json_object_get(now, what);
        if (is && !json_equal(was, is) && ++count <= MOST_NAMED)
            buffer_printf(differences, "%s%s was %s and is %s", count > 1 ? "; " : "", what,
                          json_string_value(was), json_string_value(is));
    }
    if (count > MOST_NAMED)
        buffer_printf(differences, "; and %zu more", count - MOST_NAMED);
}
