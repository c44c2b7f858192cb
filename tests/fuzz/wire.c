/* The wire's decoder. The input is fed to it raw, and is also a script of true frames, damage and
 * cuts: exactly the frames before the first damage arrive, whole. The input is also taken for a
 * message, which must come out of a queue as it went in. */
#include <string.h>

#include "launcher/protocol/message.h"
#include "tests/fuzz/fuzz.h"
#include "tests/wire_pair.h"

static void feed_raw(const uint8_t *data, size_t size) {
    struct wire wire;
    struct wire_message message;
    wire_init(&wire, "token", true);
    wire_feed(&wire, data, size);
    enum wire_result result = wire_next(&wire, &message);
    REQUIRE((result == WIRE_KEYED ? wire_next(&wire, &message) : result) != WIRE_MESSAGE);
    wire_free(&wire);
}

static enum wire_result feed_in_pieces(struct wire *wire, const struct buffer *frame, size_t piece,
                                       struct wire_message *message) {
    enum wire_result result = WIRE_NEEDS_MORE;
    for (size_t at = 0; at < frame->size && result == WIRE_NEEDS_MORE; at += piece) {
        wire_feed(wire, frame->data + at, min_u64(piece, frame->size - at));
        result = wire_next(wire, message);
    }
    return result;
}

/* Each frame takes four bytes: its length, the pieces' length, and a place and a mask for damage.
 */
static void follow_script(const uint8_t *data, size_t size) {
    struct wire sender, receiver;
    REQUIRE(wire_pair(&sender, "token", &receiver, "token"));
    for (bool sound = true; sound && size >= 4; data += 4, size -= 4) {
        struct buffer frame = {0};
        struct wire_message message;
        size_t length = min_u64(data[0], size);
        wire_seal(&sender, (struct wire_header){.number = size}, data, length, &frame);
        ((uint8_t *)frame.data)[data[2] % frame.size] ^= data[3];
        sound = data[3] == 0;
        REQUIRE((feed_in_pieces(&receiver, &frame, 1U + data[1], &message) == WIRE_MESSAGE) ==
                sound);
        REQUIRE(!sound || (message.header.number == size && message.size == length &&
                           memcmp(message.payload, data, length) == 0));
        buffer_free(&frame);
    }
    wire_free(&sender);
    wire_free(&receiver);
}

static void decode_message(const uint8_t *data, size_t size) {
    struct message message, again;
    struct queue queue = {0};
    if (size == 0 || !message_decode(&(struct wire_message){.header.kind = data[0],
                                                            .payload = (const char *)data + 1,
                                                            .size = size - 1},
                                     &message))
        return;
    queue_push(&queue, &message);
    REQUIRE(queue_pop(&queue, &again) && again.kind == message.kind && again.size == message.size);
    REQUIRE(memcmp(again.data, message.data, again.size) == 0 && again.data[again.size] == '\0');
    REQUIRE(!queue_pop(&queue, &again));
    queue_free(&queue);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    follow_script(data, size);
    feed_raw(data, size);
    decode_message(data, size);
    return 0;
}
