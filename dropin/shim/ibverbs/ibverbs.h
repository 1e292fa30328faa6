// What the files of libibverbs share.
//
// Go's collector inspects the old value of any pointer that Go overwrites, and a pointer
// that it holds must be a real one. So the places for results start as NULL, and the
// program's own context values are copied here, where they may be any bits.
#ifndef WEFT_IBVERBS_H
#define WEFT_IBVERBS_H

#pragma GCC visibility push(default) // what verbs.h declares is what the library exports
#include <infiniband/verbs.h>
#pragma GCC visibility pop

#include "../../internal/ibv/engine.h"
#include "../shim.h"

// AWAIT_EVENT waits on fd, in C, for an event that function then takes.
#define AWAIT_EVENT(function, object, fd, event) ({                                     \
	int result_ = WEFT_CALL(function, object, NULL);                                \
	while (!result_ && !(result_ = weft_await(fd)) &&                               \
	       (result_ = WEFT_CALL(function, object, event)) == EAGAIN)                \
		result_ = 0;                                                            \
	result_;                                                                        \
})

// In a forked child the mutex may be held for good. The call that follows fails anyway.
static inline void lock_for_call(pthread_mutex_t *mutex)
{
	if (pthread_mutex_trylock(mutex) != 0 && weft_running())
		pthread_mutex_lock(mutex);
}

// Each file adds its operations to a new context.
void add_memory_operations(struct verbs_context *context);
void add_cq_operations(struct verbs_context *context);
void add_qp_operations(struct verbs_context *context);

// add_batch gives a queue pair the ibv_wr_* interface, or returns an errno. free releases it.
int add_batch(struct weft_qp *qp, const struct ibv_qp_cap *capacity);

#endif
