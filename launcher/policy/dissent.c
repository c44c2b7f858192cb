#include "launcher/policy/dissent.h"

#include "config/base/majority.h"

struct testimony {
    uint64_t step, digest;
    int subject, rank;
};

static int by_subject(const void *left, const void *right) {
    const struct testimony *a = left, *b = right;
    if (a->step != b->step)
        return a->step < b->step ? -1 : 1;
    return (a->subject > b->subject) - (a->subject < b->subject);
}

static int judge(const struct testimony *alike, size_t count) {
    uint64_t *votes = allocate(count, sizeof *votes), winner = 0;
    for (size_t i = 0; i < count; i++)
        votes[i] = alike[i].digest;
    int found = majority_of(votes, count, &winner) > 0 ? NO_DISSENT : DISSENT_WITHOUT_MAJORITY;
    for (size_t i = 0; found == NO_DISSENT && i < count; i++)
        found = votes[i] == winner ? NO_DISSENT : alike[i].rank;
    free(votes);
    return found;
}

int dissent_find(struct supervisor *supervisor) {
    const struct event *events = (const struct event *)supervisor->digests.data;
    size_t heard = supervisor->digests.size / sizeof *events, count = 0;
    struct testimony *all = allocate(heard + 1, sizeof *all);
    for (size_t i = 0; i < heard; i++) {
        uint64_t step = supervisor->ranks[events[i].rank].offered_step;
        if (step > 0) /* Otherwise it died before it could say which step that was. */
            all[count++] = (struct testimony){step, events[i].step, events[i].code, events[i].rank};
    }
    qsort(all, count, sizeof *all, by_subject);
    int found = NO_DISSENT;
    for (size_t first = 0, end = 0; found < 0 && first < count; first = end) {
        while (end < count && by_subject(&all[first], &all[end]) == 0)
            end++;
        int here = judge(all + first, end - first);
        found = here > found ? here : found;
    }
    free(all);
    return found;
}
