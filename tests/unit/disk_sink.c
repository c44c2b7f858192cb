/* A pipe that nobody reads stands for a disk that has stalled. */
#include <criterion/criterion.h>
#include <string.h>
#include <unistd.h>

#include "launcher/base/disk_sink.h"

static void keep_warning(void *warnings, const char *text) {
    buffer_printf(warnings, "%s\n", text);
}

Test(disk_sink, a_disk_that_never_comes_back_holds_neither_memory_nor_the_exit, .timeout = 120) {
    static char line[4096];
    int ends[2];
    uv_loop_t loop;
    uv_async_t wake;
    struct disk_sink disk;
    struct buffer warnings = {0};
    cr_assert(pipe(ends) == 0 && uv_loop_init(&loop) == 0);
    uv_async_init(&loop, &wake, NULL);
    disk_sink_open(&disk, &wake, "events.jsonl", keep_warning, &warnings);
    disk.look_every_ms = 1;

    for (int i = 0; i < 10000; i++)
        disk_sink_write(&disk, ends[1], line, sizeof line);
    cr_expect_leq(sink_backlog(disk.sink), DROP_AT_BYTES + 2 * sizeof line);
    cr_expect_not(disk_sink_is_settled(&disk));
    while (!disk_sink_is_settled(&disk))
        uv_run(&loop, UV_RUN_ONCE);
    cr_expect(strstr(buffer_text(&warnings),
                     "the disk with events.jsonl has stalled for 0.12 s; when the job ends, what "
                     "is still unwritten will be lost\n"));

    disk_sink_close(&disk);
    uv_close((uv_handle_t *)&wake, NULL);
    uv_run(&loop, UV_RUN_DEFAULT);
    cr_expect_eq(uv_loop_close(&loop), 0);
    buffer_free(&warnings);
}
