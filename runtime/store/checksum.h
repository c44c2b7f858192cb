/* xxHash, inlined so that the preloaded runtime brings one library fewer into every process. */
#pragma once

/* The static analyser would spend most of its time inside the library. */
#ifdef __clang_analyzer__
#define XXH_STATIC_LINKING_ONLY
#else
#define XXH_INLINE_ALL
#endif
#include <xxhash.h>
