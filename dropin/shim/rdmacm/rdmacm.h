// What the files of librdmacm share.
#ifndef WEFT_RDMACM_H
#define WEFT_RDMACM_H

#include "../../internal/rdmacm/engine.h"
#include "../shim.h"

static inline struct weft_cm_id *id_of(struct rdma_cm_id *id)
{
	return (struct weft_cm_id *)id;
}

static inline struct weft_cm_channel *channel_of(struct rdma_event_channel *channel)
{
	return (struct weft_cm_channel *)channel;
}

// default_pd returns the process's default protection domain, whose context all identifiers share, or sets errno.
struct ibv_pd *default_pd(void);

// create_id is rdma_create_id for a given type of queue pair.
int create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context, enum rdma_port_space space,
	      enum ibv_qp_type type);

static inline bool is_synchronous(struct rdma_cm_id *id)
{
	return id && id_of(id)->synchronous;
}

// await_outcome gives a synchronous identifier its next event, and fails if that reports a failure.
int await_outcome(struct rdma_cm_id *id);

// PLAIN makes a call on an identifier, and yields 0 or -1.
#define PLAIN(function, id, ...) weft_as_minus_one(WEFT_CALL(function, id_of(id), ##__VA_ARGS__))

// COMPLETED is PLAIN for a call that raises an event, which a synchronous identifier waits for.
// Any other may have been destroyed by then, by the thread that took the event.
#define COMPLETED(function, id, ...) ({                                                    \
	bool synchronous_ = is_synchronous(id);                                            \
	PLAIN(function, id, ##__VA_ARGS__) ? -1 : synchronous_ ? await_outcome(id) : 0;    \
})

// release_event acknowledges the event that a synchronous identifier holds, if any.
void release_event(struct rdma_cm_id *id);

// misuse logs the cause, and fails with EINVAL.
int misuse(const char *call, const char *cause);

#endif
