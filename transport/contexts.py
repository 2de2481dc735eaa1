"""ZeroMQ contexts that end only when they are closed.

One that the garbage collector finds together with its sockets waits for ever for them to close.
"""

import zmq

_open: "set[zmq.Context[zmq.Socket[bytes]]]" = set()


def open_context() -> "zmq.Context[zmq.Socket[bytes]]":
    """Its sockets drop what is unsent when they close."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.setsockopt(zmq.LINGER, 0)
    _open.add(context)
    return context


def close_context(context: "zmq.Context[zmq.Socket[bytes]]") -> None:
    context.destroy()
    _open.discard(context)
