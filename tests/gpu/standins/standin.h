/* What the stand-ins for NVIDIA's libraries share. They do the work on the host, and abort on any
 * use that real hardware might forgive by luck. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#define DEMAND(condition)                                                                     \
    ((condition)                                                                              \
         ? (void)0                                                                            \
         : (fprintf(stderr, "stand-in: %s:%d: not so: %s\n", __FILE__, __LINE__, #condition), \
            abort()))

/* Queues work on a stream. It runs only while the stream, or one that follows it, is waited for,
 * is the only code that can
 * touch the GPU's memory, and is tried again until it returns true. `data` is copied. */
void standin_enqueue(void *stream, bool (*work)(void *data), const void *data, size_t size);
/* Threads take turns in the stand-ins: this holds their one lock to the end of the block. */
int standin_lock(void);
void standin_unlock(const int *held);
#define EXCLUSIVELY __attribute__((cleanup(standin_unlock), unused)) const int held = standin_lock()

bool standin_is_on_gpu(const void *memory, size_t bytes);
int standin_current_gpu(void);

/* STANDIN_FAULT=FUNCTION:RANK:CALL:ACTION strikes that rank's CALL-th call of FUNCTION, once in
 * each folder. ACTION is error, hang or die; this does the dying. */
enum mischief { BEHAVE, FAIL, HANG };
enum mischief standin_mischief(const char *function);
