"""The patches that make pipes, queues and pools of processes use the pool."""

from .._queues import feeder, pipes, pool_threads, queues
from .patch import Patch, within

_CONNECTION = "multiprocessing.connection:"
_QUEUE = "multiprocessing.queues:Queue"
_PUT = "_closed _sem _notempty _thread _start_thread _buffer"

PATCHES = (
    Patch(
        _CONNECTION + "Pipe",
        pipes.with_channels,
        "Opens the pipe's channels.",
        ("multiprocessing.reduction:ForkingPickler._extra_reducers",),
    ),
    Patch(
        _CONNECTION + "Connection.send",
        pipes.sending,
        "Encodes the item for the channel.",
        within(_CONNECTION, "_ForkingPickler Connection._send_bytes"),
        only="_check_closed _check_writable _send_bytes _ForkingPickler",
    ),
    Patch(
        _CONNECTION + "Connection._recv_bytes",
        pipes.receiving_bytes,
        "Gives a program that reads a message as bytes an ordinary pickle, with its values in it.",
        ("sys:_getframe",),
    ),
    Patch(
        _CONNECTION + "Connection._close",
        pipes.closing,
        "Releases the channel.",
        (_CONNECTION + "Connection._handle",),
    ),
    Patch(
        _CONNECTION + "reduce_connection",
        pipes.connection_reducer,
        "Sends the channel along with the pipe's end.",
    ),
    Patch(
        _QUEUE + ".put",
        queues.putting,
        "Writes a plain item itself if the feeder is idle, and otherwise moves its tensors.",
        (
            "multiprocessing.queues:_ForkingPickler",
            _CONNECTION + "_WaitSelector",
            *within("multiprocessing.synchronize:Semaphore#", "_semlock"),
            *within("threading:Condition#", "_lock _waiters"),
            *within(_QUEUE + ".", "_start_thread _feed _on_queue_feeder_error"),
            *within(_QUEUE + "#", f"_reader _writer _wlock _close _is_zero {_PUT}"),
        ),
        only=_PUT,
    ),
    Patch(
        "multiprocessing.queues:JoinableQueue.put",
        queues.putting,
        "Does the same.",
        ("multiprocessing.queues:JoinableQueue#_unfinished_tasks",),
        only=f"{_PUT} _cond _unfinished_tasks",
    ),
    Patch(
        _QUEUE + "._feed",
        feeder.feeding,
        "Has the feeder thread encode each item for the channel.",
        within(_QUEUE + "._feed#", "_ForkingPickler send_bytes onerror"),
    ),
    Patch(
        "multiprocessing.queues:SimpleQueue.put",
        queues.simple_putting,
        "Encodes the item for the channel.",
        (
            "multiprocessing.pool:worker#outqueue",
            *within("concurrent.futures.process:", "_process_worker _CallItem#work_id"),
            "concurrent.futures.process:_ResultItem#work_id",
        ),
        only="_ForkingPickler _wlock _writer",
    ),
)

POOL_CURE = (
    Patch(
        "multiprocessing.pool:Pool._get_sentinels",
        pool_threads.without_results,
        "Keeps the thread that replaces dead processes from spinning while a result is unread.",
        ("multiprocessing.pool:Pool#_outqueue",),
    ),
    Patch(
        "multiprocessing.pool:Pool._handle_tasks",
        pool_threads.giving_up,
        "Keeps `terminate` from hanging when it kills a process that is sending a result.",
        (
            "multiprocessing.pool:TERMINATE",
            *within("multiprocessing.queues:SimpleQueue#", "_wlock _writer"),
        ),
    ),
)
