/* Ordered connections. A partition holds their messages back, and a cut one never says so. */
#include "tests/unit/simulated.h"

struct connection *sim_connect(struct launcher *caller, struct launcher *listener) {
    struct cluster *c = caller->cluster;
    for (int i = 0; i < MOST_CALLERS; i++) {
        if (listener->office.callers[i])
            continue;
        struct connection *connection = allocate(1, sizeof *connection);
        *connection = (struct connection){caller, listener, caller->applicant, .member = -1,
                                          .older = c->connections};
        follower_introduce(&caller->follower, &connection->applicant);
        return listener->office.callers[i] = c->connections = connection;
    }
    return NULL;
}

void sim_send(struct connection *connection, enum direction direction, struct note note) {
    struct cluster *c = connection->caller->cluster;
    if (connection->caller != connection->listener && roll(c, 4) == 0)
        note.arrives_ns = c->now + roll(c, 4) * TURN_NS;
    if (!connection->is_cut)
        fifo_push(&connection->notes[direction], &note, sizeof note);
}

bool sim_receive(struct connection *connection, enum direction direction, struct note *note) {
    struct fifo *notes = &connection->notes[direction];
    if (connection->is_cut || connection->caller->side != connection->listener->side ||
        !fifo_pop(notes, note, sizeof *note))
        return false;
    if (note->arrives_ns <= connection->caller->cluster->now)
        return true;
    notes->taken -= sizeof *note;
    return false;
}

void sim_reset(struct connection *connection) {
    for (enum direction direction = UP; direction <= DOWN; direction++) {
        connection->notes[direction].taken = connection->notes[direction].items.size;
        sim_send(connection, direction, (struct note){.kind = NOTE_CLOSE});
    }
}
