// What the shims share. libweft-dropin.so implements it.
#ifndef WEFT_SHIM_H
#define WEFT_SHIM_H

#include <dlfcn.h>
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>

#define WEFT_PUBLIC __attribute__((visibility("default")))
#define WEFT_THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))

// WEFT_CALL calls a function that the Go library exports, and yields its result, 0 or an
// errno. It leaves errno itself alone. It fails unless this process has loaded Go, which
// is how an object that was inherited over fork gets its error.
#define WEFT_CALL(function, ...) WEFT_CALL_(false, function, __VA_ARGS__)

// WEFT_START_CALL loads Go if need be. It is for calls that take no earlier object.
#define WEFT_START_CALL(function, ...) WEFT_CALL_(true, function, __VA_ARGS__)

// WEFT_HIDES defines next_NAME(), which returns the function that an interposer hides, or
// NULL if libc is too old. It is looked up at start-up, since dlsym is not safe in a signal
// handler, or sooner if another library's constructor calls it.
#define WEFT_HIDES(name)                                                        \
	static inline __typeof__(&name) next_##name(void)                       \
	{                                                                       \
		static void *next;                                              \
		void *found = __atomic_load_n(&next, __ATOMIC_RELAXED);         \
		if (__builtin_expect(!found, 0)) {                              \
			found = dlsym(RTLD_NEXT, #name);                        \
			__atomic_store_n(&next, found, __ATOMIC_RELAXED);       \
		}                                                               \
		return (__typeof__(&name))found;                                \
	}                                                                       \
	__attribute__((constructor)) static void find_##name(void)              \
	{                                                                       \
		if (!next_##name())                                             \
			dlerror(); /* the program must not find our error */    \
	}

// weft_running reports whether this process, and not just an ancestor, has loaded Go.
WEFT_PUBLIC bool weft_running(void);

// weft_await takes one token from the descriptor of a bridge.Queue, and returns 0 or an
// errno. It is a read, so it obeys O_NONBLOCK, SA_RESTART and pthread_cancel.
WEFT_PUBLIC int weft_await(int fd);

// The three ways in which a library function reports the result of a call.

static inline int weft_as_errno(int error)
{
	return error ? errno = error : 0;
}

static inline int weft_as_minus_one(int error)
{
	return error ? (errno = error, -1) : 0;
}

#define WEFT_AS_POINTER(call, pointer) (weft_as_errno(call) ? NULL : (pointer))

// The rest is for the macros above, and for the files of libweft-dropin.so.

// Each load of Go, in a process or in its forked descendants, is a generation, from 1.
enum {
	WEFT_THREAD_NEW = 0,
	WEFT_THREAD_IN_GO = -1,
	WEFT_UNRESOLVED = -2,
};

// The generation that this thread is ready to call, or one of the states above.
extern WEFT_PUBLIC WEFT_THREAD_LOCAL int weft_thread;

// The signals that came while this thread was in Go, a bit for each. weft_raise_held delivers them.
extern WEFT_PUBLIC WEFT_THREAD_LOCAL unsigned weft_held;
WEFT_PUBLIC void weft_raise_held(void);

// An entry is a call site's note of its function.
struct weft_entry {
	const char *name;
	void *function;
	int generation;
};

// weft_prepare readies the process, the thread and the entry, or returns an errno.
WEFT_PUBLIC int weft_prepare(struct weft_entry *entry, bool start);

#define WEFT_CALL_(start, function_name, ...) ({                                                \
	static struct weft_entry entry_ = {#function_name, NULL, WEFT_UNRESOLVED};              \
	int error_ = 0;                                                                         \
	if (start || __builtin_expect(weft_thread != __atomic_load_n(&entry_.generation, __ATOMIC_ACQUIRE), 0)) \
		error_ = weft_prepare(&entry_, start);                                          \
	if (__builtin_expect(!error_, 1)) {                                                     \
		int generation_ = weft_thread, errno_ = errno;                                  \
		weft_thread = WEFT_THREAD_IN_GO;                                                \
		error_ = ((__typeof__(&function_name))entry_.function)(__VA_ARGS__);            \
		weft_thread = generation_;                                                      \
		__atomic_signal_fence(__ATOMIC_SEQ_CST);                                        \
		if (__builtin_expect(weft_held, 0))                                             \
			weft_raise_held();                                                      \
		errno = errno_;                                                                 \
	}                                                                                       \
	error_;                                                                                 \
})

#endif
