#include "launcher/commands/config/yaml_file.h"

#include <string.h>
#include <yaml.h>

#include "config/encoding.h"
#include "config/value.h"
#include "launcher/base/support.h"

enum { LARGEST_FILE = 64 * 1024, MOST_DEPTH = 16, MOST_KEYS = 1024 };

struct reader {
    yaml_document_t yaml;
    json_t *flat;
    int keys; /* counting each as often as an alias repeats it */
    struct fault *fault;
};

static const char *text_of(const yaml_node_t *node) {
    return node->type == YAML_SCALAR_NODE ? (const char *)node->data.scalar.value : "...";
}

/* Quotes make any word a text. */
static bool is_word(const yaml_node_t *node, const char *words) {
    return node->type == YAML_SCALAR_NODE && node->data.scalar.style == YAML_PLAIN_SCALAR_STYLE &&
           is_among(text_of(node), words);
}

static json_t *value_of(struct reader *reader, const yaml_node_t *node) {
    if (is_word(node, " true yes on false no off "))
        return json_boolean(is_word(node, " true yes on "));
    struct buffer text = {0};
    if (node->type == YAML_SEQUENCE_NODE)
        for (const yaml_node_item_t *item = node->data.sequence.items.start;
             item < node->data.sequence.items.top && text.size < LONGEST_VALUE; item++)
            buffer_printf(&text, "%s%s", text.size ? "," : "",
                          text_of(yaml_document_get_node(&reader->yaml, *item)));
    else if (!is_word(node, " null ~ "))
        buffer_puts(&text, text_of(node));
    json_t *value = text.size ? json_text(text.data, min_u64(text.size, LONGEST_VALUE)) : NULL;
    buffer_free(&text);
    return value;
}

/* Of two equal keys the later holds. */
static void forget(json_t *flat, const char *name) {
    const char *key = NULL;
    json_t *value = NULL;
    void *next = NULL;
    json_object_foreach_safe(flat, next, key,
                             value) if (starts_with(key, name) && strchr(".", key[strlen(name)]))
        json_object_del(flat, key);
}

/* `outer` is NULL at the top. Nothing deeper is entered, so an alias cannot lead round in a circle.
 */
static int flatten(struct reader *reader, const yaml_node_t *mapping, const char *outer) {
    int result = 0;
    for (const yaml_node_pair_t *pair = mapping->data.mapping.pairs.start;
         result == 0 && pair < mapping->data.mapping.pairs.top; pair++) {
        const yaml_node_t *key = yaml_document_get_node(&reader->yaml, pair->key),
                          *node = yaml_document_get_node(&reader->yaml, pair->value);
        if (++reader->keys > MOST_KEYS)
            return fail(reader->fault, "it has over %d keys", MOST_KEYS);
        if (is_word(key, " << "))
            return fail(reader->fault,
                        "line %zu: a merge (<<) is not supported; write its keys out",
                        key->start_mark.line + 1);
        char *name = format_text("%s%s%.200s", outer ? outer : "", outer ? "." : "", text_of(key));
        forget(reader->flat, name);
        if (node->type == YAML_MAPPING_NODE && !outer)
            result = flatten(reader, node, name);
        else
            json_object_set_new(reader->flat, name, value_of(reader, node));
        free(name);
    }
    return result;
}

static void begin(yaml_parser_t *parser, const struct buffer *text) {
    yaml_parser_initialize(parser);
    yaml_parser_set_input_string(parser, (const unsigned char *)buffer_text(text), text->size);
}

static int blame_line(const yaml_parser_t *parser, struct fault *fault) {
    return fail(fault, "line %zu: %s", parser->problem_mark.line + 1, parser->problem);
}

/* Before loading, for which libyaml needs the square of the depth in time. */
static int check_shape(const struct buffer *text, struct fault *fault) {
    yaml_parser_t parser;
    begin(&parser, text);
    int result = 0, depth = 0, documents = 0;
    for (yaml_event_type_t type = YAML_NO_EVENT; result == 0 && type != YAML_STREAM_END_EVENT;) {
        yaml_event_t event;
        if (!yaml_parser_parse(&parser, &event)) {
            result = blame_line(&parser, fault);
            break;
        }
        type = event.type;
        depth += type == YAML_MAPPING_START_EVENT || type == YAML_SEQUENCE_START_EVENT;
        depth -= type == YAML_MAPPING_END_EVENT || type == YAML_SEQUENCE_END_EVENT;
        if (depth > MOST_DEPTH)
            result = fail(fault, "line %zu: it is nested over %d deep", event.start_mark.line + 1,
                          MOST_DEPTH);
        else if (type == YAML_DOCUMENT_START_EVENT && documents++)
            result = fail(fault, "line %zu: a second document begins", event.start_mark.line + 1);
        yaml_event_delete(&event);
    }
    yaml_parser_delete(&parser);
    return result;
}

static int load(const struct buffer *text, json_t *flat, struct fault *fault) {
    struct reader reader = {.flat = flat, .fault = fault};
    yaml_parser_t parser;
    begin(&parser, text);
    int result = yaml_parser_load(&parser, &reader.yaml) ? 0 : blame_line(&parser, fault);
    yaml_parser_delete(&parser);
    if (result < 0)
        return -1;
    const yaml_node_t *root = yaml_document_get_root_node(&reader.yaml);
    result = root && root->type == YAML_MAPPING_NODE ? flatten(&reader, root, NULL)
                                                     : fail(fault, "it holds no keys and values");
    yaml_document_delete(&reader.yaml);
    return result;
}

int yaml_file_read(const char *path, json_t *flat, struct fault *fault) {
    struct buffer text = {0};
    bool sound = encoding_read_file(path, LARGEST_FILE, &text, fault) == 0 &&
                 check_shape(&text, fault) == 0 && load(&text, flat, fault) == 0;
    buffer_free(&text);
    return sound ? 0 : -1;
}
