// Package verbs gives Go programs RDMA: messages, and direct reads and writes of
// a peer's memory. The device weft0 is on every Linux machine, with no adapter,
// module or root. It uses shared memory within a host, and iWARP between hosts.
//
// Package cm makes a connection and its objects in one call, and is the easier
// start. By hand the order is [Open], [Device.NewPD], [Device.NewCQ], [PD.NewQP]
// and [QP.Connect]; then [PD.Register] the buffers, post requests with
// [QP.PostRecv] and [QP.PostSend], and take their completions from [CQ.Wait].
//
// Posting only queues a request. Its buffers belong to the device until its
// completion, or that of a later request on the same queue, has been taken. On
// an RC queue pair a completion means that the data is in the peer's memory.
// A request that fails moves its queue pair to the error state, where all others
// complete as flushed.
//
// Every method is safe for concurrent use, and posting and polling allocate
// nothing. Objects are closed in the reverse order of their making.
//
// # Errors
//
// A call that is refused has done nothing. Its error names the cause, and matches
// the errno that libibverbs would give: syscall.EINVAL for a bad argument or
// state, [ErrQueueFull], [ErrBusy], [ErrClosed] or errors.ErrUnsupported. What
// goes wrong later is in a completion's Err, which matches its [Status].
package verbs
