#include "launcher/base/errand.h"

#include <string.h>

#include "config/base/thread.h"

struct errands {
    uv_async_t wake;
    struct console *console;
    int unfinished;        /* the loop's, as are the next two */
    struct buffer threads; /* of pthread_t */
    bool warned;

    pthread_mutex_t lock; /* for the rest */
    pthread_cond_t changed;
    struct errand *waiting, *finished;
    int idle; /* threads that no waiting errand has a claim on */
    bool closing;
};

static void append(struct errand **list, struct errand *errand) {
    while (*list)
        list = &(*list)->next;
    errand->next = NULL;
    *list = errand;
}

/* Called and returns with the lock held. */
static void perform(struct errands *errands, struct errand *errand) {
    pthread_mutex_unlock(&errands->lock);
    errand->work(errand);
    pthread_mutex_lock(&errands->lock);
    append(&errands->finished, errand);
    if (!errand->can_wait)
        uv_async_send(&errands->wake);
}

static void *serve(void *argument) {
    struct errands *errands = argument;
    pthread_mutex_lock(&errands->lock);
    while (!errands->closing) {
        struct errand *errand = errands->waiting;
        if (!errand) {
            pthread_cond_wait(&errands->changed, &errands->lock);
            continue;
        }
        errands->waiting = errand->next;
        perform(errands, errand);
        errands->idle++;
    }
    pthread_mutex_unlock(&errands->lock);
    return NULL;
}

void errands_collect(struct errands *errands) {
    pthread_mutex_lock(&errands->lock);
    struct errand *next = errands->finished;
    errands->finished = NULL;
    pthread_mutex_unlock(&errands->lock);
    while (next) {
        struct errand *errand = next;
        next = errand->next;
        errands->unfinished--;
        errand->done(errand);
    }
}

static void on_finished(uv_async_t *wake) {
    errands_collect(wake->data);
}

struct errands *errands_open(uv_loop_t *loop, struct console *console) {
    struct errands *errands = allocate(1, sizeof *errands);
    errands->console = console;
    pthread_mutex_init(&errands->lock, NULL);
    pthread_cond_init(&errands->changed, NULL);
    must_have(uv_async_init(loop, &errands->wake, on_finished) == 0 ? errands : NULL);
    errands->wake.data = errands;
    return errands;
}

void errand_run(struct errands *errands, struct errand *errand) {
    pthread_t thread;
    int error = 0;
    errands->unfinished++;
    pthread_mutex_lock(&errands->lock);
    if (errands->idle > 0)
        errands->idle--;
    else if ((error = thread_start(&thread, serve, errands)) == 0)
        memcpy(must_have(buffer_extend(&errands->threads, sizeof thread)), &thread, sizeof thread);
    if (error)
        perform(errands, errand);
    else
        append(&errands->waiting, errand);
    pthread_mutex_unlock(&errands->lock);
    pthread_cond_signal(&errands->changed);
    if (error && !errands->warned)
        console_say(errands->console,
                    "cannot start a thread: %s; the job goes on, but a slow disk can now hold the "
                    "launcher up. See ulimit -u and -v, and the cgroup's pids.max",
                    strerror(error));
    errands->warned |= error != 0;
}

bool errands_are_done(const struct errands *errands) {
    return errands->unfinished == 0;
}

static void free_errands(uv_handle_t *wake) {
    free(wake->data);
}

void errands_close(struct errands *errands) {
    pthread_mutex_lock(&errands->lock);
    errands->closing = true;
    pthread_cond_broadcast(&errands->changed);
    pthread_mutex_unlock(&errands->lock);
    for (size_t i = 0; i < errands->threads.size / sizeof(pthread_t); i++)
        pthread_join(((const pthread_t *)errands->threads.data)[i], NULL);
    buffer_free(&errands->threads);
    pthread_cond_destroy(&errands->changed);
    pthread_mutex_destroy(&errands->lock);
    uv_close((uv_handle_t *)&errands->wake, free_errands);
}
