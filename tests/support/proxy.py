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
        sockets, self._sockets = self._sockets, []
        for each in sockets:
            end(each)

    def close(self):
        end(self._listener)
        self.cut()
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
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError):
            while True:
                data = source.recv(1 << 16)
                self.is_open.wait()
                if not data:
                    break
                sink.sendall(data)
        end(sink)


def split(address):
    host, _, port = address.rpartition(":")
    return host, int(port)


def end(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()
