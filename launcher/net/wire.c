#include "launcher/net/wire.h"

#include <sodium.h>
#include <string.h>

#include "launcher/base/support.h"

/* The last byte is the version, of the frames and of all that travels in them. */
static const char magic[8] = {'a', 'c', 'c', 'e', 'l', '/', '0', '6'};

enum { TAG_BYTES = crypto_aead_chacha20poly1305_ABYTES };

void wire_init(struct wire *wire, const char *token, bool accepting) {
    *wire = (struct wire){.accepting = accepting};
    crypto_generichash(wire->secret, sizeof wire->secret, (const unsigned char *)token,
                       strlen(token), NULL, 0);
    memcpy(wire->greeting, magic, sizeof magic);
    randombytes_buf(wire->greeting + sizeof magic, sizeof wire->greeting - sizeof magic);
}

void wire_free(struct wire *wire) {
    buffer_free(&wire->input);
    buffer_free(&wire->opened);
    sodium_memzero(wire, sizeof *wire);
}

void wire_feed(struct wire *wire, const void *data, size_t size) {
    buffer_drop_front(&wire->input, wire->consumed);
    wire->consumed = 0;
    memcpy(must_have(buffer_extend(&wire->input, size)), data, size);
}

static void derive_keys(struct wire *wire, const unsigned char *other) {
    unsigned char greetings[2][WIRE_GREETING_BYTES], keys[2][WIRE_KEY_BYTES];
    memcpy(greetings[wire->accepting], wire->greeting, WIRE_GREETING_BYTES);
    memcpy(greetings[!wire->accepting], other, WIRE_GREETING_BYTES);
    crypto_generichash((unsigned char *)keys, sizeof keys, (const unsigned char *)greetings,
                       sizeof greetings, wire->secret, sizeof wire->secret);
    memcpy(wire->send_key, keys[wire->accepting], WIRE_KEY_BYTES);
    memcpy(wire->receive_key, keys[!wire->accepting], WIRE_KEY_BYTES);
    sodium_memzero(keys, sizeof keys);
    wire->keyed = true;
}

static enum wire_result open_frame(struct wire *wire, const unsigned char *sealed, uint32_t size,
                                   struct wire_message *message) {
    buffer_truncate(&wire->opened, 0);
    unsigned char *plain = must_have(buffer_extend(&wire->opened, size - TAG_BYTES));
    if (crypto_aead_chacha20poly1305_decrypt(plain, NULL, NULL, sealed, size, NULL, 0,
                                             (const unsigned char *)&wire->received,
                                             wire->receive_key) != 0)
        return WIRE_FORGED;
    wire->received++;
    wire->consumed += sizeof size + size;
    memcpy(&message->header, plain, sizeof message->header);
    message->payload = wire->opened.data + sizeof message->header;
    message->size = wire->opened.size - sizeof message->header;
    return WIRE_MESSAGE;
}

enum wire_result wire_next(struct wire *wire, struct wire_message *message) {
    const unsigned char *next = (const unsigned char *)buffer_text(&wire->input) + wire->consumed;
    size_t available = wire->input.size - wire->consumed;
    if (!wire->keyed) {
        if (memcmp(next, magic, min_u64(available, sizeof magic)) != 0)
            return WIRE_FOREIGN;
        if (available < WIRE_GREETING_BYTES)
            return WIRE_NEEDS_MORE;
        derive_keys(wire, next);
        wire->consumed += WIRE_GREETING_BYTES;
        return WIRE_KEYED;
    }
    uint32_t size = 0;
    if (available < sizeof size)
        return WIRE_NEEDS_MORE;
    memcpy(&size, next, sizeof size);
    if (size < sizeof(struct wire_header) + TAG_BYTES ||
        size > (wire->received > 0 ? WIRE_FRAME_LIMIT : WIRE_FIRST_FRAME_LIMIT))
        return WIRE_FORGED;
    if (available - sizeof size < size)
        return WIRE_NEEDS_MORE;
    return open_frame(wire, next + sizeof size, size, message);
}

void wire_seal(struct wire *wire, struct wire_header header, const void *payload, size_t size,
               struct buffer *out) {
    uint32_t sealed_size = (uint32_t)(sizeof header + size + TAG_BYTES);
    buffer_append(out, &sealed_size, sizeof sealed_size);
    unsigned char *frame = must_have(buffer_extend(out, sealed_size));
    memcpy(frame, &header, sizeof header);
    if (size > 0)
        memcpy(frame + sizeof header, payload, size);
    crypto_aead_chacha20poly1305_encrypt(frame, NULL, frame, sizeof header + size, NULL, 0, NULL,
                                         (const unsigned char *)&wire->sent, wire->send_key);
    wire->sent++;
}
