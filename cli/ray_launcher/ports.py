"""A free port on this machine's Ray address, for a node that has yet to start."""

import socket

import ray

from greenroom.spec.errors import SetupError


def hold_port() -> tuple[socket.socket, str]:
    """While the socket is open, the system gives its address to nobody who does not ask for it by number."""
    host: str = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
    is_v6 = ":" in host
    holder = socket.socket(socket.AF_INET6 if is_v6 else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # it never listens, so the node may
    try:
        holder.bind((host, 0))
    except OSError as error:
        holder.close()
        raise SetupError(
            f"Cannot listen on {host}, which Ray takes for this machine's address: {error.strerror}.",
            "Start Ray here with another --node-ip-address.",
        ) from None
    return holder, f"{f'[{host}]' if is_v6 else host}:{holder.getsockname()[1]}"
