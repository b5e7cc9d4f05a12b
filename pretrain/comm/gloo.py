"""gloo's sockets: how many it opens, and on which interface."""

import contextlib
import fcntl
import os
import resource
import socket
import struct
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from pretrain.comm import environment

_INTERFACE = "GLOO_SOCKET_IFNAME"
_LAZY = "TORCH_GLOO_LAZY_INIT"
_SIOCGIFADDR = 0x8915  # Linux's request for an interface's IPv4 address


def allow_all_files() -> None:
    """The store has a socket to each rank, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def lazy_group(timeout: timedelta) -> Any:
    """All ranks, of which two connect only when they first talk."""
    chosen = _LAZY in os.environ
    os.environ.setdefault(_LAZY, "1")
    try:
        return dist.new_group(timeout=timeout, backend="gloo")
    finally:
        if not chosen:  # a lazy send waits for its peer, which could lock a group that sends in batches
            del os.environ[_LAZY]


def choose_interface(store: Any, store_host: str) -> None:
    """gloo listens at the address of the host's name. Where other nodes cannot reach that, name another way.

    On the store's own node its name may be a loopback address too, so another node says what it is there.
    """
    if environment.node_index() == 1:  # all its ranks: LOCAL_RANK may come without LOCAL_WORLD_SIZE
        store.set("store-address", _outer_address(store_host))
    if _INTERFACE in os.environ or _outer_address(socket.gethostname()):
        return
    target = _outer_address(store_host) or store.get("store-address").decode()
    if interface := target and _interface_towards(target):
        os.environ[_INTERFACE] = interface


def _outer_address(host: str) -> str:
    """Empty for a loopback address, and for a name with no IPv4 address."""
    try:
        address = socket.gethostbyname(host)
    except OSError:
        return ""
    return "" if address.startswith("127.") else address


def _interface_towards(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # sends nothing: the kernel only chooses the route
        local_address = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                if (
                    fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24]
                    == local_address
                ):
                    return name
    return None
