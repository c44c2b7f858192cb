#include "launcher/protocol/message.h"

#include <string.h>

#define SIZE_OF(member) sizeof(((struct message *)NULL)->body.member)

static const size_t body_sizes[MESSAGE_KINDS] = {[MESSAGE_BOOTSTRAP] = SIZE_OF(bootstrap),
                                                 [REPORT_JOIN] = SIZE_OF(join),
                                                 [REPORT_EVENT] = SIZE_OF(event),
                                                 [REPORT_FACTS] = SIZE_OF(worker),
                                                 [REPORT_TEXT] = SIZE_OF(text),
                                                 [REPORT_SAMPLES] = SIZE_OF(sampling),
                                                 [REPORT_PROGRESS] = SIZE_OF(progress),
                                                 [COMMAND_ACCEPTED] = SIZE_OF(office),
                                                 [COMMAND_FOLDER] = SIZE_OF(able),
                                                 [COMMAND_START] = SIZE_OF(start),
                                                 [COMMAND_ACTION] = SIZE_OF(action),
                                                 [COMMAND_VERDICT] = SIZE_OF(verdict)};

struct message message_with_text(enum message_kind kind, const char *text) {
    return (struct message){.kind = kind, .data = text, .size = strlen(text)};
}

static struct wire_header header_of(const struct message *message) {
    return (struct wire_header){.kind = message->kind, .attempt = (uint32_t)message->attempt};
}

static void append_payload(struct buffer *out, const struct message *message) {
    buffer_append(out, &message->body, body_sizes[message->kind]);
    buffer_append(out, message->data, message->size);
    must_have(out->failed ? NULL : out);
}

void message_send(struct peer *peer, const struct message *message) {
    struct buffer payload = {0};
    append_payload(&payload, message);
    peer_send(peer, header_of(message), payload.data, payload.size);
    buffer_free(&payload);
}

bool message_decode(const struct wire_message *frame, struct message *message) {
    if (frame->header.kind >= MESSAGE_KINDS || frame->size < body_sizes[frame->header.kind])
        return false;
    size_t size = body_sizes[frame->header.kind];
    *message = (struct message){.kind = (enum message_kind)frame->header.kind,
                                .attempt = (int)frame->header.attempt,
                                .data = frame->payload + size,
                                .size = frame->size - size};
    memcpy(&message->body, frame->payload, size);
    return true;
}

void queue_push(struct queue *queue, const struct message *message) {
    struct wire_message frame = {.header = header_of(message),
                                 .size = body_sizes[message->kind] + message->size};
    buffer_append(&queue->waiting, &frame, sizeof frame);
    append_payload(&queue->waiting, message);
    *(char *)must_have(buffer_extend(&queue->waiting, 1)) = '\0';
}

bool queue_pop(struct queue *queue, struct message *message) {
    if (queue->at == queue->taken.size) {
        buffer_free(&queue->taken);
        *queue = (struct queue){.taken = queue->waiting};
    }
    if (queue->taken.size == 0)
        return false;
    struct wire_message frame;
    memcpy(&frame, queue->taken.data + queue->at, sizeof frame);
    frame.payload = queue->taken.data + queue->at + sizeof frame;
    queue->at += sizeof frame + frame.size + 1;
    return message_decode(&frame, message);
}

void queue_free(struct queue *queue) {
    buffer_free(&queue->waiting);
    buffer_free(&queue->taken);
}
