#include "launcher/net/interfaces.h"

#include <string.h>

#include "config/base/words.h"

enum route route_of(const struct peer *peer) {
    struct address_text own = peer_address(peer, true);
    if (starts_with(own.text, "127.") || strcmp(own.text, "::1") == 0)
        return ROUTE_LOOPBACK;
    return strcmp(own.text, peer_address(peer, false).text) == 0 ? ROUTE_OWN_ADDRESS
                                                                 : ROUTE_NETWORK;
}

static void add_name(struct interfaces *interfaces, const char *name) {
    struct interfaces copy = *interfaces;
    for (char *rest = copy.names; rest;)
        if (strcmp(strsep(&rest, ","), name) == 0)
            return;
    size_t used = strlen(interfaces->names);
    if (used + 1 + strlen(name) < sizeof interfaces->names)
        snprintf(interfaces->names + used, sizeof interfaces->names - used, "%s%s", used ? "," : "",
                 name);
}

void interfaces_add(struct interfaces *interfaces, const struct address_text *address) {
    uv_interface_address_t *all = NULL;
    int count = 0;
    uv_interface_addresses(&all, &count);
    for (int i = 0; i < count; i++)
        if (!all[i].is_internal &&
            strcmp(address_text((const struct sockaddr *)&all[i].address).text, address->text) == 0)
            add_name(interfaces, all[i].name);
    uv_free_interface_addresses(all, count);
}
