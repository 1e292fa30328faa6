// Event channels, and waiting for events.
#include <stdlib.h>
#include <unistd.h>

#include "rdmacm.h"

enum { EXIT_GRACE_SECONDS = 5 };

WEFT_PUBLIC struct rdma_event_channel *rdma_create_event_channel(void)
{
	struct weft_cm_channel *channel = calloc(1, sizeof *channel);
	int error = channel ? WEFT_START_CALL(weft_rdma_create_event_channel, channel) : ENOMEM;
	if (error)
		free(channel);
	return WEFT_AS_POINTER(error, &channel->channel);
}

WEFT_PUBLIC void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	if (!WEFT_CALL(weft_rdma_destroy_event_channel, channel_of(channel)))
		free(channel);
}

// take does not wait. It returns EAGAIN if the event has been discarded.
static int take(struct rdma_event_channel *channel, uint32_t handle, struct rdma_cm_event **out)
{
	struct weft_cm_event *taken = calloc(1, sizeof *taken);
	int error = taken ? WEFT_CALL(weft_rdma_get_cm_event, channel_of(channel), handle, taken) : ENOMEM;
	if (error) {
		free(taken);
		return error;
	}
	struct rdma_cm_event *event = &taken->event;
	if (event->listen_id && taken->recipient->synchronous && rdma_migrate_id(event->id, NULL)) {
		rdma_destroy_id(event->id); // which rejects it, for want of a descriptor
		rdma_ack_cm_event(event);
		return EAGAIN;
	}
	*out = event;
	return 0;
}

WEFT_PUBLIC int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **event)
{
	if (!channel || !event)
		return misuse(__func__, "the channel or the place for the event is NULL");
	uint32_t handle = channel_of(channel)->handle;
	// A forked child must not take its parent's token.
	int fd = channel->fd, error = WEFT_CALL(weft_rdma_get_cm_event, channel_of(channel), handle, NULL);
	while (!error && !(error = weft_await(fd)) && (error = take(channel, handle, event)) == EAGAIN)
		error = 0;
	if (error && weft_running() && WEFT_CALL(weft_rdma_get_cm_event, channel_of(channel), handle, NULL)) {
		// Programs such as rping destroy the channel under this thread on their way
		// out, and count on it to stay blocked, as it does in the kernel.
		sleep(EXIT_GRACE_SECONDS);
		misuse(__func__, "the channel has been destroyed, or was inherited over fork");
		error = EBADF;
	}
	return weft_as_minus_one(error);
}

WEFT_PUBLIC int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	if (!event)
		return misuse(__func__, "the event is NULL");
	int result = PLAIN(weft_rdma_ack_cm_event, &((struct weft_cm_event *)event)->recipient->id);
	free(event);
	return result;
}

void release_event(struct rdma_cm_id *id)
{
	if (id && id->event) {
		rdma_ack_cm_event(id->event);
		id->event = NULL;
	}
}

int await_outcome(struct rdma_cm_id *id)
{
	release_event(id);
	if (rdma_get_cm_event(id->channel, &id->event))
		return -1;
	return weft_as_minus_one(id->event->event == RDMA_CM_EVENT_REJECTED ? ECONNREFUSED : abs(id->event->status));
}

WEFT_PUBLIC int rdma_write_cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type kind, int status, uint64_t argument)
{
	if ((int)kind != WEFT_CM_EVENT_USER)
		return misuse(__func__, "the event is not RDMA_CM_EVENT_USER");
	return weft_as_minus_one(WEFT_CALL(weft_rdma_write_cm_event, id_of(id), kind, status, argument));
}

WEFT_PUBLIC const char *rdma_event_str(enum rdma_cm_event_type kind)
{
#define NAMED(name) [RDMA_CM_EVENT_##name] = "RDMA_CM_EVENT_" #name
#define NEWER(name) [WEFT_CM_EVENT_##name] = "RDMA_CM_EVENT_" #name
	static const char *const names[] = {
		NAMED(ADDR_RESOLVED), NAMED(ADDR_ERROR), NAMED(ROUTE_RESOLVED), NAMED(ROUTE_ERROR),
		NAMED(CONNECT_REQUEST), NAMED(CONNECT_RESPONSE), NAMED(CONNECT_ERROR), NAMED(UNREACHABLE),
		NAMED(REJECTED), NAMED(ESTABLISHED), NAMED(DISCONNECTED), NAMED(DEVICE_REMOVAL),
		NAMED(MULTICAST_JOIN), NAMED(MULTICAST_ERROR), NAMED(ADDR_CHANGE), NAMED(TIMEWAIT_EXIT),
		NEWER(ADDRINFO_RESOLVED), NEWER(ADDRINFO_ERROR), NEWER(USER),
	};
	return (size_t)kind < sizeof names / sizeof *names ? names[kind] : "UNKNOWN EVENT";
}

int misuse(const char *call, const char *cause)
{
	WEFT_START_CALL(weft_rdma_report, (char *)call, (char *)cause);
	return weft_as_minus_one(EINVAL);
}
