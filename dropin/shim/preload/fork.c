// What a forked child does about its parent's objects.

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../engine/engine.h"
#include "../shim.h"
#include "loader.h"

// A copy of a socket would keep its port taken, and hide from peers that the parent has
// closed it or died. This runs between fork and its return, so it allocates nothing.
void weft_close_engine_descriptors(void)
{
	char entries[4096] __attribute__((aligned(8)));
	int directory = syscall(SYS_openat, AT_FDCWD, "/proc/self/fd", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	ssize_t length;

	if (directory < 0)
		return;
	while ((length = syscall(SYS_getdents64, directory, entries, sizeof entries)) > 0) {
		for (ssize_t at = 0; at < length; at += ((struct dirent64 *)(entries + at))->d_reclen) {
			int fd = atoi(((struct dirent64 *)(entries + at))->d_name);

			if (syscall(SYS_fcntl, fd, F_GETSIG) == WEFT_DESCRIPTOR_MARK)
				syscall(SYS_close, fd);
		}
	}
	syscall(SYS_close, directory);
}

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
