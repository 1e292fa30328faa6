// An adapter or a kernel goes on with what a process has handed it. Weft ends with the
// process, so it finishes first.
//
// A process may end in a signal handler, which may have interrupted malloc or Go. So the
// thread that exits does not enter Go: it wakes a goroutine, and waits for its answer.

#include <limits.h>
#include <linux/futex.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../../engine/engine.h"
#include "../shim.h"
#include "loader.h"

enum {
	FINISH_SECONDS = 15, // more than the engine's own limits add up to
	STUCK_SECONDS = 3,   // for a handler that has interrupted Go, which may hold a lock for good
};

uint32_t weft_ending;
WEFT_THREAD_LOCAL bool weft_exiting;

WEFT_HIDES(_exit)

static void report_unfinished(void)
{
	static const char line[] = "weft: exit: gave up waiting; the last datagrams or acknowledgements may be lost\n";
	struct pollfd out = {.fd = STDERR_FILENO, .events = POLLOUT};

	// A full pipe would block, and a closed one raise SIGPIPE.
	if (!weft_log_is_off() && poll(&out, 1, 0) == 1 && out.revents == POLLOUT)
		syscall(SYS_write, STDERR_FILENO, line, sizeof line - 1);
}

static void finish(void)
{
	uint32_t running = WEFT_RUNNING;
	struct timespec deadline;

	if (!weft_running_here())
		return;
	weft_exiting = true;
	clock_gettime(CLOCK_MONOTONIC, &deadline);
	deadline.tv_sec += weft_thread == WEFT_THREAD_IN_GO ? STUCK_SECONDS : FINISH_SECONDS;
	if (__atomic_compare_exchange_n(&weft_ending, &running, WEFT_FINISHING, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST))
		syscall(SYS_futex, &weft_ending, FUTEX_WAKE_PRIVATE, INT_MAX);
	while (__atomic_load_n(&weft_ending, __ATOMIC_SEQ_CST) == WEFT_FINISHING) {
		if (syscall(SYS_futex, &weft_ending, FUTEX_WAIT_BITSET_PRIVATE, WEFT_FINISHING, &deadline, NULL, FUTEX_BITSET_MATCH_ANY) != 0 &&
		    errno == ETIMEDOUT) {
			__atomic_store_n(&weft_ending, WEFT_FINISHED, __ATOMIC_SEQ_CST);
			report_unfinished();
		}
	}
}

static void finish_on_exit(int status, void *unused)
{
	(void)status, (void)unused;
	finish();
}

// Destructors and atexit handlers may still send. exit runs its handlers last to first, and
// the one that runs all destructors is registered after the libraries' constructors. atexit
// would not do: it ties a handler to this library's destructor.
__attribute__((constructor)) static void finish_last(void)
{
	on_exit(finish_on_exit, NULL);
}

WEFT_PUBLIC void _exit(int status)
{
	finish();
	next__exit()(status); // which may be a sanitizer's
	__builtin_unreachable();
}

WEFT_PUBLIC void _Exit(int status)
{
	_exit(status);
}
