// What a forked child does about its parent's objects.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "../shim.h"
#include "loader.h"

bool weft_log_is_off(void)
{
	const char *level = getenv("WEFT_LOG");

	return level && strcasecmp(level, "off") == 0;
}

int weft_report_inherited(const char *engine_function)
{
	static pid_t reported_in;
	pid_t self = getpid();

	if (__atomic_exchange_n(&reported_in, self, __ATOMIC_RELAXED) != self && !weft_log_is_off())
		dprintf(STDERR_FILENO, "weft: %s: the object was inherited over fork, and works only in the process that made it\n",
			engine_function + strlen("weft_"));
	return EBADF;
}
