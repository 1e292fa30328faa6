// What the Go library exports for librdmacm. Each function returns 0 or an errno.
#ifndef WEFT_RDMACM_ENGINE_H
#define WEFT_RDMACM_ENGINE_H

#include <rdma/rdma_cma.h>
#include <stdbool.h>

// The shim allocates these structures and frees them. A request's identifier is the exception: Go allocates that.

struct weft_cm_channel {
	struct rdma_event_channel channel;
	uint32_t handle;
};

struct weft_cm_id {
	struct rdma_cm_id id;
	uint32_t handle;

	// What id gets, once it is bound to the device and has a route.
	struct ibv_pd *default_pd;
	struct ibv_sa_path_rec path;

	// Only the shim uses these.
	bool synchronous; // the channel is its own
	bool requests_get_qp;
	struct ibv_qp_init_attr request_qp;
	struct rdma_addrinfo *addrinfo;
};

struct weft_cm_event {
	struct rdma_cm_event event;
	struct weft_cm_id *recipient;
	uint8_t private_data[UINT8_MAX + 1]; // padded with zeros, as InfiniBand's is
};

// Debian 12's header lacks them.
enum {
	WEFT_CM_EVENT_ADDRINFO_RESOLVED = 16,
	WEFT_CM_EVENT_ADDRINFO_ERROR = 17,
	WEFT_CM_EVENT_USER = 18,
};

int weft_rdma_create_event_channel(struct weft_cm_channel *channel);
int weft_rdma_destroy_event_channel(struct weft_cm_channel *channel);
// It gives EAGAIN if the event has been discarded. With no place for one, it only checks the channel.
// That may have been freed during a wait, so the caller reads its handle beforehand.
int weft_rdma_get_cm_event(struct weft_cm_channel *channel, uint32_t handle, struct weft_cm_event *event);
int weft_rdma_ack_cm_event(struct weft_cm_id *recipient);
int weft_rdma_write_cm_event(struct weft_cm_id *id, int kind, int status, uint64_t argument);

int weft_rdma_create_id(struct weft_cm_id *id);
int weft_rdma_destroy_id(struct weft_cm_id *id);
int weft_rdma_migrate_id(struct weft_cm_id *id, struct weft_cm_channel *channel);
int weft_rdma_set_option(struct weft_cm_id *id, int level, int name, void *value, size_t length);

int weft_rdma_bind_addr(struct weft_cm_id *id, struct sockaddr *addr);
int weft_rdma_resolve_addr(struct weft_cm_id *id, struct sockaddr *from, struct sockaddr *to);
int weft_rdma_resolve_route(struct weft_cm_id *id);
int weft_rdma_listen(struct weft_cm_id *id);

int weft_rdma_connect(struct weft_cm_id *id, struct rdma_conn_param *param);
int weft_rdma_establish(struct weft_cm_id *id);
int weft_rdma_accept(struct weft_cm_id *id, struct rdma_conn_param *param);
int weft_rdma_reject(struct weft_cm_id *id, void *private_data, uint8_t length);
int weft_rdma_notify(struct weft_cm_id *id, int event);
int weft_rdma_disconnect(struct weft_cm_id *id, bool *event_is_due);

int weft_rdma_create_qp(struct weft_cm_id *id); // once id->qp is set
int weft_rdma_destroy_qp(struct weft_cm_id *id); // clears id->qp, which the shim then destroys
int weft_rdma_init_qp_attr(struct weft_cm_id *id, struct ibv_qp_attr *attr, int *mask);

int weft_rdma_join_multicast(struct weft_cm_id *id, struct sockaddr *group, bool send_only, uintptr_t context);
int weft_rdma_leave_multicast(struct weft_cm_id *id, struct sockaddr *group);

int weft_rdma_report(char *call, char *cause);

#endif
