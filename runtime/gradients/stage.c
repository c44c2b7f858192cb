#include "runtime/gradients/stage.h"

#include <stdlib.h>

#include "runtime/math/kernels.h"

_Static_assert(TRANSPORT_UNIT_BYTES == LANES * sizeof(float), "parts must be whole units");

bool stage_init(struct reduce_stage *stage, size_t most_terms, float *scratch) {
    size_t members = (size_t)stage->members;
    stage->ranks = calloc(members, sizeof *stage->ranks);
    stage->parts = calloc(members, sizeof *stage->parts);
    stage->transfers = calloc(2 * members, sizeof *stage->transfers);
    stage->operands = (float **)calloc(FIRST_TERM + most_terms, sizeof(float *));
    stage->received = scratch + stage->plan.temporaries * stage->plan.tile;
    for (unsigned i = 0; stage->operands && i < stage->plan.temporaries; i++)
        stage->operands[FIRST_TEMPORARY + i] = scratch + i * stage->plan.tile;
    return sum_plan_init(&stage->sums, most_terms) && stage->ranks && stage->parts &&
           stage->transfers && stage->operands;
}

void stage_free(struct reduce_stage *stage) {
    sum_plan_free(&stage->sums);
    free(stage->ranks);
    free(stage->parts);
    free(stage->transfers);
    free((void *)stage->operands);
}

static void list_transfer(struct reduce_stage *stage, size_t *count, float *data, struct range part,
                          int member, bool sending) {
    if (member != stage->own && range_size(part) > 0)
        stage->transfers[(*count)++] =
            (struct transfer){data, range_size(part) * sizeof *data, stage->ranks[member], sending};
}

static int transfer(struct reduce_stage *stage, size_t count, struct fault *fault) {
    return count > 0
               ? stage->transport->ops->transfer(stage->transport, stage->transfers, count, fault)
               : 0;
}

/* Slot by slot, since a transport takes only one transfer to each peer at a time. */
int stage_fetch(struct reduce_stage *stage, float *const *held, struct fault *fault) {
    struct range own = stage->parts[stage->own];
    float *room = stage->received;
    int result = 0;
    for (unsigned slot = 0; result == 0 && slot < stage->sums.slots; slot++) {
        size_t count = 0;
        for (size_t i = 0; i < stage->sums.term_count; i++) {
            struct sum_term term = stage->sums.terms[i];
            if (term.slot != slot)
                continue;
            if (term.holder != stage->own) {
                stage->operands[FIRST_TERM + i] = room;
                list_transfer(stage, &count, room, own, term.holder, false);
                room += range_size(own);
                continue;
            }
            stage->operands[FIRST_TERM + i] = held[slot] + own.first;
            for (int member = 0; member < stage->members; member++)
                list_transfer(stage, &count, held[slot] + stage->parts[member].first,
                              stage->parts[member], member, true);
        }
        result = transfer(stage, count, fault);
    }
    return result;
}

/* A temporary holds only the present tile. */
static float *operand(const struct reduce_stage *stage, uint32_t number, uint64_t at) {
    if (number == NO_OPERAND)
        return NULL;
    return stage->operands[number] + (number >= FIRST_TEMPORARY && number < FIRST_TERM ? 0 : at);
}

void stage_add(struct reduce_stage *stage, const struct division *division) {
    struct device *device = stage->device;
    const struct kernels *kernels = kernels_available(0);
    const struct sum_plan *sums = &stage->sums;
    uint64_t size = range_size(stage->parts[stage->own]);
    for (uint64_t at = 0; at < size; at += stage->plan.tile) {
        uint64_t count = min_u64(stage->plan.tile, size - at);
        for (size_t i = 0; i < sums->addition_count; i++) {
            float *out = operand(stage, sums->additions[i].out, at);
            const float *left = operand(stage, sums->additions[i].left, at);
            const float *right = operand(stage, sums->additions[i].right, at);
            if (division && i + 1 == sums->addition_count)
                division->squares[at / BLOCK_FLOATS] =
                    kernels->mean(out, left, right, division->divisor, count);
            else if (right)
                device->ops->add(device, out, left, right, count);
            else
                device_copy(device, out, left, count);
        }
    }
}

int stage_all_gather(struct reduce_stage *stage, float *values, struct fault *fault) {
    struct range own = stage->parts[stage->own];
    size_t count = 0;
    for (int member = 0; member < stage->members; member++) {
        struct range part = stage->parts[member];
        list_transfer(stage, &count, values + own.first, own, member, true);
        list_transfer(stage, &count, values + part.first, part, member, false);
    }
    int result = transfer(stage, count, fault);
    return result < 0 ? result : stage->device->ops->wait(stage->device, fault);
}
