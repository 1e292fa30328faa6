// A library that calls back from its destructor, and from an exit handler that is older than Weft's.
#include <stdlib.h>

void (*in_destructor)(void), (*after_weft)(void);

__attribute__((destructor)) static void unload(void)
{
	if (in_destructor)
		in_destructor();
}

static void last(int status, void *unused)
{
	(void)status, (void)unused;
	if (after_weft)
		after_weft();
}

__attribute__((constructor)) static void load(void)
{
	on_exit(last, NULL);
}
