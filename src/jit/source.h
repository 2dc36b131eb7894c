/* Fills templates into self-contained CUDA source. The functions append to `source`, which the caller frees. */
#pragma once

#include "base/embedded.h"
#include "base/text.h"
#include "dgjit/core.h"
#include "ops/plan.h"

/* Every filled source starts with these, and the kernel's name. */
#define SOURCE_FIRST_WORDS "#define KERNEL_NAME "

enum { SOURCE_MAX_NAME_LENGTH = 255, SOURCE_MAX_CONSTANTS = 1024, SOURCE_MAX_TEMPLATE_BYTES = 16 << 20 };

/* A prelude (KERNEL_NAME, the constants as constexpr int or long long, the wgmma wrappers), then the spec's templates.
 * A line `#include "path"` names a file under kernel_templates/, and is replaced by it the first time and by nothing
 * later, whatever #if surrounds it. */
dg_status source_from_spec(const kernel_spec *spec, text *source);
/* The same, with templates from another list than embedded_templates. */
dg_status source_from_files(const kernel_spec *spec, const embedded_file *files, text *source);

typedef enum { SOURCE_INTEGER, SOURCE_BOOLEAN, SOURCE_REAL } source_constant_kind;

typedef struct {
    const char *name;
    source_constant_kind kind;
    int64_t integer; /* SOURCE_INTEGER: an int, or a long long if it must be. SOURCE_BOOLEAN: a bool. */
    double real;     /* SOURCE_REAL: a double, bit for bit. Infinities and NaN are allowed. */
} source_constant;

/* A prelude (KERNEL_NAME, the constants in order of name), then a user's template as it is, with its own line numbers.
 * DG_INVALID: null pointers, names that are not distinct identifiers, sizes past the limits above, and an #include
 * by absolute path, whose file the cache key would not cover. No other #include finds a file. */
dg_status source_from_template(const char *kernel_name, const char *template_text, const source_constant *constants,
                               int64_t constant_count, text *source);

/* Only an identifier may go into source or a file name. `role` says in the error what the name is for. */
dg_status source_check_name(const char *role, const char *name);
