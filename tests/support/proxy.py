"""A TCP proxy on loopback, which a test can break."""

import contextlib
import socket
import threading


class Proxy:
    """Forwards `address` to `target`. While `is_open` is cleared it holds all bytes back."""

    def __init__(self, address, target):
        self.is_open = threading.Event()
        self.is_open.set()
        self.target = target
        self._listener = socket.create_server(split(address))
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Ends the connections that it has."""
        for each in list(self._sockets):
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def close(self):
        for each in (self._listener, *self._sockets):
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
        self.is_open.set()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                try:
                    far = socket.create_connection(split(self.target))
                except OSError:
                    near.close()
                    continue
                for each in (near, far):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.extend((near, far))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while True:
                data = source.recv(1 << 16)
                self.is_open.wait()
                if not data:
                    break
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def split(address):
    host, _, port = address.rpartition(":")
    return host, int(port)
