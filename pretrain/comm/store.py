"""The TCP store at which the ranks meet. It has no authentication, and neither have gloo and NCCL."""

import os
import socket
from datetime import timedelta

import torch.distributed as dist

from pretrain.comm import environment, gloo


def open_store(timeout: timedelta, world_size: int | None = None) -> dist.TCPStore:
    """Serve the store or connect to it. With `world_size`, the server waits for all ranks.

    A job on one machine listens on the loopback only, and so do the process groups that it makes later.
    """
    gloo.allow_all_files()
    host, port = environment.meeting_point()
    serving = environment.serves_store()
    listener = None
    if environment.is_on_one_machine():
        loopback = next(name for _, name in socket.if_nameindex() if name in ("lo", "lo0"))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback)
        os.environ.setdefault("NCCL_SOCKET_IFNAME", loopback)
        if serving:
            listener = _listen(host, port)
    return dist.TCPStore(
        host,
        port,
        world_size,
        serving,
        timeout,
        wait_for_workers=world_size is not None,
        multi_tenant=True,  # the stores of one process share a server
        master_listen_fd=listener,
    )


def _listen(host: str, port: int) -> int | None:
    """A socket for torch to own. Left to itself, it listens on every interface, whatever `host` is."""
    try:
        return socket.create_server((host, port)).detach()
    except OSError:  # the port is taken: torch shares this process's server, or reports another's
        return None
