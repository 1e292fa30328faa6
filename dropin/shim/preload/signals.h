// How the loader keeps the program's signals its own.
#ifndef WEFT_SIGNALS_H
#define WEFT_SIGNALS_H

#include <signal.h>

// weft_dlopen_go loads a Go library, which is left with no signal handlers, and whose
// threads take no signals.
void *weft_dlopen_go(const char *path);

// weft_give_signal_stack gives the calling thread a signal stack unless it has one, and
// returns what to pass to weft_take_signal_stack when the thread ends.
void *weft_give_signal_stack(void);
void weft_take_signal_stack(void *stack);

#endif
