"""The network between the hosts of a run: which address reaches the others, and noticing when one falls silent.

Silence is measured with TCP keepalive. The other host's kernel answers its probes however busy the process there is,
so a slow step is never taken for a lost link.
"""

import math
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass

import psutil

from mmrl.errors import InputError, RunError
from mmrl.log import printable
from mmrl.loopback import is_loopback

LINK_TIMEOUT = 60  # seconds
_PROBES = 10
_FINISHED = b"\0"  # the exit message of a rank that has finished
_MAX_EXIT_MESSAGE = 4096  # bytes, which a socket takes without blocking
_RESUME = "The same command on every host resumes the run from its last checkpoint."


def keep_alive(connection: socket.socket, timeout: int) -> None:
    for option in keep_alive_options(timeout):
        connection.setsockopt(*option)


def keep_alive_options(timeout: int) -> list[tuple[int, int, int]]:
    """The socket options that make a connection fail once the other host has been silent for `timeout` seconds."""
    interval = math.ceil(timeout / _PROBES)
    options = {
        "TCP_KEEPALIVE" if sys.platform == "darwin" else "TCP_KEEPIDLE": interval,
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": max(1, timeout // interval - 1),
        "TCP_USER_TIMEOUT": 1000 * timeout,  # on Linux, also while data is on its way
    }
    known = [(socket.IPPROTO_TCP, getattr(socket, name), n) for name, n in options.items() if hasattr(socket, name)]
    return [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *known]


def address_towards(host: str) -> str:
    """This machine's address on the route to `host`, in IPv4 if there is one. No packet is sent to it."""
    try:
        routes = sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM), key=lambda route: route[0])
        with socket.socket(routes[0][0], socket.SOCK_DGRAM) as probe:
            probe.connect(routes[0][4])
            return str(probe.getsockname()[0])
    except OSError as error:
        raise InputError(
            f"{socket.gethostname()} has no route to {host} ({error.strerror}). "
            "Give the launcher an address of the first host that all hosts reach."
        ) from None


def interfaces() -> dict[str, list[str]]:
    """The IP addresses of each network interface, with those of IPv4 first."""
    return {
        name: [own.address for kind in (socket.AF_INET, socket.AF_INET6) for own in found if own.family == kind]
        for name, found in psutil.net_if_addrs().items()
    }


@dataclass(frozen=True)
class _Peer:
    rank: int
    host: str
    address: str
    port: int

    def __str__(self) -> str:
        return f"Rank {self.rank} on {self.host} ({self.address})"


class LinkMonitor:
    """Watches a rank's connections to the ranks on other hosts, and ends the process when one is lost.

    No error can be raised in a thread that waits in Gloo or NCCL, so the process exits at once, as if it were killed.
    A run folder is safe against that, and workers end with their parent.
    """

    def __init__(self, rank: int, address: str, timeout: int, gather: Callable[[_Peer], list[_Peer]]) -> None:
        """All ranks must construct it together. `gather` is an all-gather of Python objects."""
        self.failure: str | None = None  # why another rank has stopped
        self._timeout, self._closed = timeout, threading.Event()
        self._watchers: list[socket.socket] = []
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        with socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN) as listener:
            everyone = gather(_Peer(rank, socket.gethostname(), address, listener.getsockname()[1]))
            peers = [own for own in everyone if _on_different_hosts(address, own.address)]
            connections = {peer: self._connect(peer, address) for peer in peers}
            self._accept(listener, peers)
        for peer, connection in connections.items():
            threading.Thread(target=self._watch, args=(peer, connection), name="mmrl-link", daemon=True).start()

    def close(self, cause: str | None = None) -> None:
        """Stops watching. A `cause` tells the other ranks why this one stops early."""
        self._closed.set()
        message = _FINISHED if cause is None else cause.encode(errors="replace")[:_MAX_EXIT_MESSAGE]
        for watcher in self._watchers:
            with closing(watcher), suppress(OSError):
                watcher.sendall(message)

    def _connect(self, peer: _Peer, own_address: str) -> socket.socket:
        try:
            connection = socket.create_connection((peer.address, peer.port), self._timeout, (own_address, 0))
        except OSError as error:
            raise RunError(f"{peer} cannot be reached ({error}). Open all TCP ports between the hosts.") from None
        keep_alive(connection, self._timeout)
        connection.settimeout(None)  # a peer sends nothing until it exits
        return connection

    def _accept(self, listener: socket.socket, peers: Iterable[_Peer]) -> None:
        awaited = [peer.address for peer in peers]
        listener.settimeout(self._timeout)
        while awaited:
            try:
                watcher, (address, *_) = listener.accept()
            except TimeoutError:
                raise RunError(f"{awaited[0]} cannot reach this host. Open all TCP ports between the hosts.") from None
            if address in awaited:
                awaited.remove(address)
                self._watchers.append(watcher)
            else:
                watcher.close()

    def _watch(self, peer: _Peer, connection: socket.socket) -> None:
        """Waits for the one message that a peer sends as it exits. A peer that is killed sends none."""
        message = b""
        try:
            with connection, suppress(ConnectionResetError):
                while part := connection.recv(_MAX_EXIT_MESSAGE):
                    message += part
        except OSError:
            self._end(
                f"{peer} has been silent for {self._timeout} s, so the link or that host is down. {_RESUME} "
                "To wait out longer outages, raise run.link_timeout."
            )
        if message != _FINISHED and not self.failure:
            self.failure = f"{peer} has stopped: {message.decode(errors='replace') or 'it was killed, or crashed.'}"
            self._closed.wait(self._timeout)  # this rank may yet stop by itself, at its next collective
            self._end(f"{self.failure}\n{_RESUME}")

    def _end(self, message: str) -> None:
        if not self._closed.is_set():
            try:
                self.close(message)
                print(f"Error: {printable(message)}", file=sys.stderr, flush=True)
            finally:
                os._exit(1)


def _on_different_hosts(one: str, other: str) -> bool:
    return one != other and not (is_loopback(one) or is_loopback(other))
