// What the Go library exports for its loader.
#ifndef WEFT_ENGINE_H
#define WEFT_ENGINE_H

// The F_SETSIG of every socket that Go has opened.
#define WEFT_DESCRIPTOR_MARK 61

int weft_expect_threads(int count);
int weft_read_environment(char **environment);
int weft_finish(void);

#endif
