/* The bytes between two launchers. No input or output happens here.
 *
 * Each side opens with a greeting that holds a fresh nonce. The token and both nonces give a key
 * for each direction, under which every frame is encrypted and authenticated with its sequence
 * number. So a frame cannot be forged, replayed, reordered, reflected or moved to another
 * connection, and the first one that verifies proves that its sender has the token. */
#pragma once

#include "config/base/buffer.h"

enum { WIRE_KEY_BYTES = 32, WIRE_GREETING_BYTES = 40 };
/* What a stranger can make us hold, and what a peer can. */
enum { WIRE_FIRST_FRAME_LIMIT = 32 * 1024, WIRE_FRAME_LIMIT = 256 * 1024 * 1024 };

struct wire_header {
    uint32_t kind;
    int32_t rank;
    int32_t code;
    uint32_t attempt;
    uint64_t number;
};

struct wire_message {
    struct wire_header header;
    const char *payload; /* followed by a NUL; valid until the wire is next used for receiving */
    size_t size;
};

struct wire {
    bool accepting; /* this side did not dial */
    bool keyed;
    unsigned char secret[WIRE_KEY_BYTES], greeting[WIRE_GREETING_BYTES];
    unsigned char send_key[WIRE_KEY_BYTES], receive_key[WIRE_KEY_BYTES];
    uint64_t sent, received;
    struct buffer input, opened;
    size_t consumed;
};

enum wire_result {
    WIRE_NEEDS_MORE,
    WIRE_KEYED, /* the greetings are exchanged, so messages can be sent */
    WIRE_MESSAGE,
    WIRE_FOREIGN, /* not our protocol, or not our version of it */
    WIRE_FORGED,  /* a frame is oversized, or does not verify */
};

/* The caller sends `greeting`. */
void wire_init(struct wire *wire, const char *token, bool accepting);
void wire_free(struct wire *wire);

void wire_feed(struct wire *wire, const void *data, size_t size);
enum wire_result wire_next(struct wire *wire, struct wire_message *message);
void wire_seal(struct wire *wire, struct wire_header header, const void *payload, size_t size,
               struct buffer *out);
