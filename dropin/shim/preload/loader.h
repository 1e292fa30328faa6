// What the loader shares with the other files of libweft-dropin.so.
#ifndef WEFT_LOADER_H
#define WEFT_LOADER_H

#include <stdbool.h>

// weft_running_here is weft_running, but false in the child of a vfork too.
bool weft_running_here(void);

// weft_close_engine_descriptors closes a forked child's copies of Go's sockets.
void weft_close_engine_descriptors(void);

// weft_report_inherited explains, once, why a call has failed, and returns its errno.
int weft_report_inherited(const char *engine_function);

#endif
