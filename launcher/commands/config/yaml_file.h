/* A YAML or JSON file, with its words read as Accelerate's PyYAML reads them. */
#pragma once

#include <jansson.h>

#include "config/base/fault.h"

/* Adds "key" and "outer.inner" to `flat`, each with a text, true or false. A key whose value is
 * null or empty is left out. A list's items are joined with commas. */
int yaml_file_read(const char *path, json_t *flat, struct fault *fault);
