"""Connects every process of a job to process 0."""

import contextlib
import ipaddress
import json
import socket
import time

JOIN_SECONDS = 300.0  # as long as JAX waits
_GREETING_BYTES = 64


def bind_host(host: str) -> str:
    """Where process 0 listens: on the address that was given, and not on every interface."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(host))
    try:
        resolved = ipaddress.ip_address(socket.gethostbyname(host))
    except OSError as error:
        raise ValueError(f"The coordinator's host {host!r} is unknown: {error}.") from None
    # Debian resolves a host's own name to loopback, where no other host could reach it.
    return "" if resolved.is_loopback and host != "localhost" else host


def listen(host: str, port: int) -> socket.socket:
    """A listening socket; an empty `host` is every interface."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ValueError(
            f"Process 0 cannot listen on {host}:{port} ({error.strerror}): give it an address of "
            "its own host and a free port, with MASTER_ADDR and JAXDIST_PORT."
        ) from None


def accept_all(server: socket.socket, size: int) -> dict[int, socket.socket]:
    """Waits for the other processes, closes `server`, and lets them go on."""
    links: dict[int, socket.socket] = {}
    deadline = time.monotonic() + JOIN_SECONDS
    with server:
        while missing := sorted(set(range(1, size)) - set(links)):
            server.settimeout(max(deadline - time.monotonic(), 1e-3))
            try:
                link, _ = server.accept()
            except TimeoutError:
                raise TimeoutError(
                    f"Processes {missing} of {size} did not join in {JOIN_SECONDS:.0f} s."
                ) from None
            if (greeting := _greeting(link)) is None:
                link.close()
            elif greeting[0] in missing and greeting[1] == size:
                links[greeting[0]] = link
            else:
                raise ValueError(
                    f"A process came as rank {greeting[0]} of {greeting[1]}, but this job of "
                    f"{size} lacks only {missing}: give each its own RANK and the same WORLD_SIZE."
                )
    for link in links.values():
        link.sendall(b"\n")
    return links


def connect(host: str, port: int, rank: int, size: int) -> socket.socket:
    """Returns once all processes have reached process 0."""
    deadline = time.monotonic() + JOIN_SECONDS
    while True:
        try:
            link = socket.create_connection((host, port), JOIN_SECONDS)
            if link.getsockname() != link.getpeername():  # TCP can connect a port to itself
                break
            link.close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"Process 0 did not answer at {host}:{port} in {JOIN_SECONDS:.0f} s: {error}."
                ) from None
        time.sleep(0.05)
    link.sendall(json.dumps([rank, size]).encode().ljust(_GREETING_BYTES))
    if link.recv(1) != b"\n":
        raise ConnectionError(f"Process 0, at {host}:{port}, did not start the job: see its log.")
    return link


def _greeting(link: socket.socket) -> tuple[int, int] | None:
    """The caller's rank and job size; `None` for a stranger, such as a health check."""
    link.settimeout(5)
    with contextlib.suppress(OSError, ValueError, TypeError):
        rank, size = json.loads(link.recv(_GREETING_BYTES, socket.MSG_WAITALL))
        return int(rank), int(size)
    return None
