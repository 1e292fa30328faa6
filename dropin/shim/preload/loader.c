// Loads the Go library at the first call that needs it, and readies threads to call it.

#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "../../engine/engine.h"
#include "../shim.h"
#include "loader.h"
#include "signals.h"

#define ENGINE_FILE "libweft-engine.so"

WEFT_THREAD_LOCAL int weft_thread;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; // guards the rest
static void *engine;                                     // NULL until this process has loaded it
static pid_t engine_pid;
static int generation;
static int threads; // that have called this generation, and are alive
static pthread_key_t thread_end;
static WEFT_THREAD_LOCAL void *signal_stack;

bool weft_running(void)
{
	return __atomic_load_n(&engine, __ATOMIC_ACQUIRE) != NULL;
}

bool weft_running_here(void)
{
	return weft_running() && engine_pid == getpid();
}

int weft_await(int fd)
{
	eventfd_t token;

	return eventfd_read(fd, &token) == 0 ? 0 : errno;
}

// None of Go's threads survives a fork, so the child must never enter that runtime.
static void after_fork(void)
{
	if (engine)
		weft_close_engine_descriptors();
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	engine = NULL;
	threads = 0;
	weft_thread = WEFT_THREAD_NEW;
	weft_held = 0;
}

static void end_thread(void *unused)
{
	(void)unused;
	if (weft_thread != WEFT_THREAD_NEW)
		__atomic_sub_fetch(&threads, 1, __ATOMIC_RELAXED);
	weft_thread = WEFT_THREAD_NEW;
	weft_take_signal_stack(signal_stack);
	signal_stack = NULL;
}

// The dynamic linker would hand a forked child its parent's dead runtime, so the child
// loads a copy, under a name that no ancestor has used.
static void *open_copy(const char *path)
{
	char name[PATH_MAX];
	void *library = NULL;
	int from = open(path, O_RDONLY | O_CLOEXEC), to = memfd_create(ENGINE_FILE, MFD_CLOEXEC);
	ssize_t sent = -1;

	while (from >= 0 && to >= 0 && (sent = sendfile(to, from, NULL, INT_MAX)) > 0)
		continue;
	int length = snprintf(name, sizeof name, "/proc/thread-self/fd/%*s%d", generation, "", to);
	if (sent == 0 && length < PATH_MAX) {
		memset(strchr(name, ' '), '/', generation);
		library = weft_dlopen_go(name);
	}
	int error = errno;
	close(from);
	close(to);
	errno = error;
	return library;
}

// CALL_LOCKED is WEFT_CALL for the loader itself.
#define CALL_LOCKED(library, function, ...) ({                                  \
	__typeof__(&function) function_ = dlsym(library, #function);            \
	weft_thread = WEFT_THREAD_IN_GO;                                        \
	function_(__VA_ARGS__);                                                 \
	weft_thread = generation;                                               \
})

// Its call returns once Go has initialised its packages.
static void admit_thread(void *library)
{
	if (!signal_stack)
		signal_stack = weft_give_signal_stack();
	pthread_setspecific(thread_end, &thread_end);
	CALL_LOCKED(library, weft_expect_threads, __atomic_add_fetch(&threads, 1, __ATOMIC_RELAXED));
}

// Go ends the process if it cannot reserve its address space, so this tries first.
static bool has_room_for_go(void)
{
	const size_t least = (size_t)1536 << 20;
	void *room = mmap(NULL, least, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (room != MAP_FAILED) {
		munmap(room, least);
		return true;
	}
	dprintf(STDERR_FILENO, "weft: cannot start: Go needs about 2 GB of address space, %s\n",
		errno == EAGAIN ? "which mlockall(MCL_FUTURE) counts against RLIMIT_MEMLOCK; set ulimit -l unlimited, or leave out MCL_FUTURE"
				: "more than RLIMIT_AS leaves; raise ulimit -v");
	return false;
}

static int load(void)
{
	char path[PATH_MAX];
	Dl_info self;
	struct rlimit files;

	if (!has_room_for_go())
		return ENOMEM;
	if (generation++ == 0) {
		pthread_key_create(&thread_end, end_thread);
		pthread_atfork(NULL, NULL, after_fork);
	}
	dladdr(&lock, &self);
	const char *slash = strrchr(self.dli_fname, '/');
	snprintf(path, sizeof path, "%.*s" ENGINE_FILE, slash ? (int)(slash + 1 - self.dli_fname) : 0, self.dli_fname);

	// Go takes its seed from these bytes, which a fork copies: relatives would draw the same keys.
	// The C library is done with them. Finding zeroes, Go asks the kernel.
	void *seed = (void *)getauxval(AT_RANDOM);
	if (seed)
		memset(seed, 0, 16);

	// Go raises this limit, which would give a program that uses select descriptors beyond its reach.
	getrlimit(RLIMIT_NOFILE, &files);
	void *library = generation == 1 ? weft_dlopen_go(path) : open_copy(path);
	if (!library) {
		const char *cause = dlerror();

		dprintf(STDERR_FILENO, "weft: cannot load %s: %s\n", path, cause ? cause : strerror(errno));
		return ENODEV;
	}
	engine_pid = getpid();
	admit_thread(library);
	weft_ending = WEFT_RUNNING;
	CALL_LOCKED(library, weft_finish_when_asked, &weft_ending);
	setrlimit(RLIMIT_NOFILE, &files);
	__atomic_store_n(&engine, library, __ATOMIC_RELEASE);
	return 0;
}

static int prepare_locked(struct weft_entry *entry, bool start)
{
	int error = engine ? 0 : load();

	if (error)
		return error;
	if (weft_thread == WEFT_THREAD_NEW)
		admit_thread(engine);
	if (start)
		CALL_LOCKED(engine, weft_read_environment, environ);
	if (entry->generation == generation)
		return 0;
	if (!(entry->function = dlsym(engine, entry->name))) {
		dprintf(STDERR_FILENO, "weft: " ENGINE_FILE " lacks %s; install all the libraries from one build\n", entry->name);
		return ENOSYS;
	}
	__atomic_store_n(&entry->generation, generation, __ATOMIC_RELEASE);
	return 0;
}

int weft_prepare(struct weft_entry *entry, bool start)
{
	int saved_errno = errno, cancel_state;
	sigset_t all, mask;

	if (weft_thread == WEFT_THREAD_IN_GO)
		return EDEADLK; // a signal handler has interrupted a call
	if (!start && !weft_running())
		return weft_report_inherited(entry->name);

	// Neither a handler nor a cancellation may leave the lock held.
	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &mask);
	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
	pthread_mutex_lock(&lock);
	int error = prepare_locked(entry, start);
	pthread_mutex_unlock(&lock);
	pthread_setcancelstate(cancel_state, NULL);
	pthread_sigmask(SIG_SETMASK, &mask, NULL);
	errno = saved_errno;
	return error;
}
