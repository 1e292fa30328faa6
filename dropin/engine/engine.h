// What the Go library exports for its loader.
#ifndef WEFT_ENGINE_H
#define WEFT_ENGINE_H

#include <stdint.h>

// The F_SETSIG of every descriptor that Go has opened: the second if the program uses the file too.
#define WEFT_DESCRIPTOR_MARK 61
#define WEFT_SHARED_MARK 62

int weft_expect_threads(int count);
int weft_read_environment(char **environment);

// The engine finishes its work once the futex at state is WEFT_FINISHING, and then makes it WEFT_FINISHED.
enum { WEFT_RUNNING, WEFT_FINISHING, WEFT_FINISHED };
int weft_finish_when_asked(uint32_t *state);

#endif
