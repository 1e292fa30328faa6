// What package ibv exports to libibverbs. Go allocates and frees every object.
#ifndef WEFT_IBV_ENGINE_H
#define WEFT_IBV_ENGINE_H

#include <infiniband/verbs.h>

struct weft_device {
	struct ibv_device device;
	void *no_driver[32]; // vendors' libraries look here to see whether the device is theirs
};

struct weft_context {
	uint32_t handle;
	struct verbs_context verbs;
};

struct weft_channel {
	struct ibv_comp_channel channel;
	uint32_t handle;
};

struct weft_cq {
	struct ibv_cq_ex ex; // which starts as an ibv_cq does
	struct ibv_wc current;
};

struct weft_qp {
	struct ibv_qp_ex ex;
	struct weft_batch *batch; // the shim's, if the queue pair has the extended interface
};

int weft_ibv_get_device_list(struct ibv_device ***list, int *count);
int weft_ibv_get_device_guid(struct ibv_device *device, __be64 *guid);
int weft_ibv_open_device(struct ibv_device *device, struct weft_context **context);
int weft_ibv_close_device(struct ibv_context *context);
int weft_ibv_query_device(struct ibv_context *context, struct ibv_device_attr *attr);
int weft_ibv_query_port(struct ibv_context *context, uint32_t port, struct ibv_port_attr *attr);
int weft_ibv_query_gid(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry);
int weft_ibv_query_gid_table(struct ibv_context *context, void *entries, size_t room, size_t entry_size, size_t *count);
int weft_ibv_query_pkey(struct ibv_context *context, uint32_t port, int index, __be16 *pkey);
int weft_ibv_get_pkey_index(struct ibv_context *context, uint32_t port, __be16 pkey, int *index);

// The calls that get events are made twice: to check the object, with no place for the
// event; and after weft_await, when EAGAIN means to wait again.
int weft_ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event);
int weft_ibv_ack_async_event(struct ibv_async_event *event);

int weft_ibv_alloc_pd(struct ibv_context *context, struct ibv_pd **pd);
int weft_ibv_dealloc_pd(struct ibv_pd *pd);
int weft_ibv_reg_mr(struct ibv_pd *pd, uintptr_t address, size_t length, uint64_t iova, unsigned access, struct ibv_mr **mr);
int weft_ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, uintptr_t address, size_t length, unsigned access);
int weft_ibv_dereg_mr(struct ibv_mr *mr);
int weft_ibv_alloc_mw(struct ibv_pd *pd, unsigned type, struct ibv_mw **mw);
int weft_ibv_bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind);
int weft_ibv_dealloc_mw(struct ibv_mw *mw);

int weft_ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr, struct ibv_ah **ah);
int weft_ibv_init_ah_from_wc(struct ibv_context *context, uint32_t port, struct ibv_wc *wc, struct ibv_grh *grh, struct ibv_ah_attr *attr);
int weft_ibv_destroy_ah(struct ibv_ah *ah);

int weft_ibv_create_comp_channel(struct ibv_context *context, struct ibv_comp_channel **channel);
int weft_ibv_destroy_comp_channel(struct ibv_comp_channel *channel);
int weft_ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq);
int weft_ibv_ack_cq_events(struct ibv_cq *cq, unsigned count);

int weft_ibv_create_cq(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr, struct weft_cq **cq);
int weft_ibv_resize_cq(struct ibv_cq *cq, int size);
int weft_ibv_req_notify_cq(struct ibv_cq *cq, int solicited_only);
int weft_ibv_poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wc, int *count);
int weft_ibv_destroy_cq(struct ibv_cq *cq);

int weft_ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr, struct ibv_srq **srq);
int weft_ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask);
int weft_ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr);
int weft_ibv_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int weft_ibv_destroy_srq(struct ibv_srq *srq);

int weft_ibv_create_qp(struct ibv_qp_init_attr_ex *attr, struct weft_qp **qp);
int weft_ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask);
int weft_ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, struct ibv_qp_init_attr *init);
int weft_ibv_attach_mcast(struct ibv_qp *qp, union ibv_gid *group);
int weft_ibv_detach_mcast(struct ibv_qp *qp, union ibv_gid *group);
int weft_ibv_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int weft_ibv_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);
int weft_ibv_wr_complete(struct ibv_qp *qp, struct ibv_send_wr *wr, unsigned count, int mistake);
int weft_ibv_destroy_qp(struct ibv_qp *qp);

// What the shim can find wrong with a batch of ibv_wr_* calls.
enum weft_mistake {
	WEFT_NO_MISTAKE,
	WEFT_TOO_MANY_REQUESTS,
	WEFT_TOO_MANY_BUFFERS,
	WEFT_TOO_MUCH_INLINE,
	WEFT_NO_REQUEST_BEGUN,
};

#endif
