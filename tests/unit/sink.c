#include <criterion/criterion.h>
#include <sched.h>
#include <unistd.h>

#include "launcher/base/sink.h"

Test(sink, what_is_held_is_written_only_on_release_and_in_order, .timeout = 120) {
    enum { WRITES = 200 };
    int ends[2];
    uv_loop_t loop;
    uv_async_t wake;
    struct sink sink;
    unsigned char bytes[WRITES];
    cr_assert(pipe(ends) == 0 && uv_loop_init(&loop) == 0);
    uv_async_init(&loop, &wake, NULL);
    sink_init(&sink, &wake);

    sink_hold(&sink, true);
    for (int i = 0; i < WRITES; i++) {
        sink_write(&sink, ends[1], &(unsigned char){(unsigned char)i}, 1);
        sched_yield();
    }
    cr_expect_eq(sink_progress(&sink), 0);
    sink_hold(&sink, false);
    while (sink_backlog(&sink) > 0)
        uv_run(&loop, UV_RUN_ONCE);
    cr_assert_eq(read(ends[0], bytes, sizeof bytes), WRITES);
    for (int i = 0; i < WRITES; i++)
        cr_expect_eq(bytes[i], i);

    sink_free(&sink);
    uv_close((uv_handle_t *)&wake, NULL);
    uv_run(&loop, UV_RUN_DEFAULT);
    cr_expect_eq(uv_loop_close(&loop), 0);
}
