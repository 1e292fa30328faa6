// An adapter or a kernel goes on with what a process has handed it. Weft ends with the
// process, so it finishes first.

#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../engine/engine.h"
#include "../shim.h"
#include "loader.h"

// Destructors run after the program's atexit handlers, which may still send.
__attribute__((destructor)) static void finish(void)
{
	if (weft_running_here())
		WEFT_CALL(weft_finish);
}

WEFT_PUBLIC void _exit(int status)
{
	stack_t stack;

	// A signal handler may have interrupted malloc, which Go needs to start a thread.
	if (weft_running() && sigaltstack(NULL, &stack) == 0 && !(stack.ss_flags & SS_ONSTACK))
		finish();
	for (;;)
		syscall(SYS_exit_group, status);
}

WEFT_PUBLIC void _Exit(int status)
{
	_exit(status);
}
