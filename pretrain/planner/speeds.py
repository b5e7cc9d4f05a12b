"""What one matmul, copy, collective or launch takes. How they overlap is left to the other modules."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Speeds:
    """Rates are FLOPs or bytes a second, as a job can use them. The defaults leave a cost out."""

    flops: float  # of a large matmul
    link_bandwidth: float  # within a node
    network_bandwidth: float  # of one GPU's adapter
    gpus_per_node: int = 8
    mixing_flops: float = math.inf  # of attention's scores, or of a recurrence
    memory_bandwidth: float = math.inf
    host_bandwidth: float = math.inf
    half_speed_size: float = 0  # a matmul this many rows or columns across runs at half the rate
    fp8_speedup: float = 1
    latency: float = 0  # seconds that any ring collective takes
    hop: float = 0  # and those for each rank in its ring
    direct_latency: float = 0  # of a batch of sends and receives
    launch: float = 0  # of the host, for a kernel outside a graph
    message_launch: float = 0  # and for each send or receive of an all-to-all
    least_unit: float = 0  # for one unit's forward and backward
    shares_links: bool = False  # whether the buckets of different communicators wait for each other
    interference: float = 0  # the share of a hidden collective's time that the kernels beside it lose

    def efficiency(self, rows: float, columns: float) -> float:
        return 1 / (1 + self.half_speed_size / rows + self.half_speed_size / columns)

    def ring(self, size: float, ranks: int, stride: int) -> float:
        """One collective in which a rank sends `size` bytes, among ranks that lie `stride` apart.

        A ring that leaves its node can use the network adapter of each of its members there.
        """
        if not size:
            return 0
        members = math.ceil(self.gpus_per_node / stride)
        bandwidth = self.link_bandwidth
        if ranks > members:
            bandwidth = min(bandwidth, members * self.network_bandwidth)
        return size / bandwidth + self.latency + ranks * self.hop

    def all_to_all(self, size: float, ranks: int, stride: int) -> float:
        """Likewise, but what a rank sends to other nodes all goes through its own adapter."""
        if not size:
            return 0
        elsewhere = max(0, ranks - math.ceil(self.gpus_per_node / stride)) / (ranks - 1)
        return (
            max(size / self.link_bandwidth, size * elsewhere / self.network_bandwidth) + self.direct_latency
        )

    def direct(self, size: float, span: int) -> float:
        """From rank to rank, within a group that spans this many consecutive ranks."""
        if not size:
            return 0
        bandwidth = self.link_bandwidth if span <= self.gpus_per_node else self.network_bandwidth
        return size / bandwidth + self.direct_latency
