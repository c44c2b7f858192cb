/* The host list parser: any text gives as many sound names as it says, or a message. */
#include <string.h>

#include "launcher/net/endpoint.h"
#include "launcher/net/hostlist.h"
#include "tests/fuzz/fuzz.h"

static void check_names(const struct hostlist *hosts) {
    int count = 0;
    for (size_t at = 0, size = 0; at < hosts->names.size; at += size + 1, count++) {
        const char *name = hosts->names.data + at;
        size = strlen(name);
        REQUIRE(size > 0 && size <= LONGEST_HOST && *name != '-' && !strpbrk(name, "[], ;$"));
    }
    REQUIRE(count == hosts->count && count <= MOST_HOSTS);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct buffer text = {0};
    buffer_append(&text, data, size);
    struct hostlist hosts = {0};
    struct fault fault = {""};
    if (hostlist_expand(&hosts, buffer_text(&text), &fault) == 0)
        check_names(&hosts);
    else
        REQUIRE(fault.text[0] != '\0');
    struct endpoint endpoint;
    if (endpoint_parse(buffer_text(&text), 1, &endpoint, &fault) == 0)
        REQUIRE(endpoint.host[0] != '\0' && endpoint.port >= 1 && endpoint.port <= 65535);
    buffer_free(&hosts.names);
    buffer_free(&text);
    return 0;
}
