#include <criterion/criterion.h>

#include "launcher/policy/roster.h"

static struct roster roster;

static int join(int node_rank, int workers) {
    return roster_join(&roster, &(struct applicant){.node_rank = node_rank,
                                                    .workers = workers,
                                                    .most_workers = workers,
                                                    .leads_machine = true});
}

static void begin(void) {
    roster_init(&roster, 4);
    join(0, 4);
}

static void end(void) {
    roster_free(&roster);
}

TestSuite(roster, .init = begin, .fini = end);

Test(roster, those_without_a_node_rank_fill_the_gaps) {
    int last = join(3, 1), free = join(ANY_NODE_RANK, 2), second = join(1, 3);
    roster_arrange(&roster, 4, 0);
    cr_assert_eq(roster.world, 10);
    cr_assert_eq(roster.members[second].first_rank, 4);
    cr_assert_eq(roster.members[free].first_rank, 7);
    cr_assert_eq(roster.holders[9], last);
    for (int spare = 0; spare < MOST_SPARES; spare++)
        cr_assert_geq(join(ANY_NODE_RANK, 1), 0);
    cr_assert_eq(join(ANY_NODE_RANK, 1), ROSTER_FULL);
}

Test(roster, a_node_rank_is_free_again_once_its_holder_has_left) {
    int holder = join(2, 1);
    cr_assert_eq(join(2, 1), ROSTER_TAKEN);
    roster_leave(&roster, holder);
    cr_assert_geq(join(2, 1), 0);
}

Test(roster, a_newcomer_never_inherits_the_ranks_of_a_running_attempt) {
    int lost = join(1, 1);
    roster_arrange(&roster, 4, 0);
    roster_leave(&roster, lost);
    int newcomer = join(1, 1);
    cr_assert(newcomer != lost && !roster.members[newcomer].taking_part);
}
