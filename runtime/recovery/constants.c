#include "runtime/recovery/constants.h"

void constants_note_start(const struct registry *registry) {
    for (size_t i = 0; i < registry->count; i++) {
        accel_tensor *tensor = registry->tensors[i];
        tensor->is_constant =
            tensor->is_parameter && !tensor->trainable && tensor_is_alike_everywhere(tensor);
        tensor->first_probe = tensor->is_constant ? tensor_probe(tensor) : 0;
    }
}

void constants_look_again(const struct registry *registry) {
    for (size_t i = 0; i < registry->count; i++) {
        accel_tensor *tensor = registry->tensors[i];
        tensor->is_constant = tensor->is_constant && tensor_probe(tensor) == tensor->first_probe;
    }
}
