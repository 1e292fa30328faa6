// What the loader shares with the other files of libweft-dropin.so.
#ifndef WEFT_LOADER_H
#define WEFT_LOADER_H

#include <stdbool.h>
#include <stdint.h>

#include "../shim.h"

// weft_ending is the futex of weft_finish_when_asked.
extern uint32_t weft_ending;

// weft_exiting says that this thread has had the engine finish, so nothing would end a wait of its.
extern WEFT_THREAD_LOCAL bool weft_exiting;

// weft_log_is_off reports whether WEFT_LOG forbids even the lines about errors.
bool weft_log_is_off(void);

// weft_running_here is weft_running, but false in the child of a vfork too.
bool weft_running_here(void);

// weft_owns reports whether Go, running in this very process, needs fd to stay as it is.
bool weft_owns(int fd);

// weft_close_program_descriptors closes all the others in a range.
void weft_close_program_descriptors(unsigned first, unsigned last);

// weft_close_engine_descriptors closes a forked child's copies of those that only Go uses.
void weft_close_engine_descriptors(void);

// weft_report_inherited explains, once, why a call has failed, and returns its errno.
int weft_report_inherited(const char *engine_function);

#endif
