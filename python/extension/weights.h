/* From the tuples and words of dgjit._weights and dgjit._packing to the structs of <dgjit/weights.h>. */
#pragma once

#include "framework.h"

/* Sets a dg_weights_format from its members' values, in decimal with a space after each. */
bool weights_read_format(const call_site *site, const char *name, const char *word, void *format);
/* Sets all that a dg_pack_weights_args says of the checkpoint and the shard. */
bool weights_read_layer(call_site *site, PyObject *layer, void *args);
