#include "runtime/comm/nccl/library.h"

#include <dlfcn.h>
#include <glob.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>

#include "config/base/files.h"

static void *open_in(const char *folder, const char *name) {
    return dlopen(path_join(folder, name).text, RTLD_NOW);
}

/* Environment modules set one of these, and do not always add to LD_LIBRARY_PATH. */
static void *open_from_module(void) {
    static const char *const variables[] = {"NCCL_HOME", "NCCL_ROOT", "EBROOTNCCL"};
    void *library = NULL;
    for (size_t i = 0; i < COUNT_OF(variables) && !library; i++) {
        const char *root = getenv(variables[i]);
        if (root && *root && !(library = open_in(root, "lib/" NCCL_LIBRARY)))
            library = open_in(root, "lib64/" NCCL_LIBRARY);
    }
    return library;
}

/* In a Python environment libaccel lies in lib, and NVIDIA's wheel in site-packages below that. */
static void *open_from_wheel(void) {
    static const char inside_libaccel = 0;
    Dl_info self;
    struct path own;
    if (!dladdr(&inside_libaccel, &self) || !realpath(self.dli_fname, own.text))
        return NULL;
    struct path pattern =
        path_join(dirname(own.text), "python3*/*-packages/nvidia/nccl/lib/" NCCL_LIBRARY);
    glob_t found = {0};
    void *library =
        glob(pattern.text, 0, NULL, &found) == 0 ? dlopen(found.gl_pathv[0], RTLD_NOW) : NULL;
    globfree(&found);
    return library;
}

void *nccl_open_library(struct fault *fault) {
    /* By its name first, so that a copy which PyTorch has loaded is the one used. */
    void *library = dlopen(NCCL_LIBRARY, RTLD_NOW);
    if (library)
        return library;
    fault_set(fault, "%s; name its folder in LD_LIBRARY_PATH, or the one above in NCCL_HOME",
              dlerror());
    if ((library = open_from_module()) || (library = open_from_wheel()))
        return library;
    return open_in(NCCL_FOLDER_OF_BUILD, NCCL_LIBRARY);
}
