"""Gathers in a lossless code: a shard is coded once after each change, and all ranks learn whether it fit."""

from collections.abc import Sequence

import torch

from pretrain.comm.group import Group
from pretrain.console import log
from pretrain.engine.bucket import Bucket

RETRY_EVERY = 100  # updates; a bucket that went back and forth would have its CUDA graph captured each time


class CodedGathers:
    """`buckets` are all of the plan's, also those that this rank holds none of."""

    def __init__(self, buckets: Sequence[Bucket], everyone: Group, device: torch.device) -> None:
        self._buckets = buckets
        self._everyone = everyone
        self._device = device
        self._overflowed: tuple[int, ...] = ()
        self._rounds = 0
        self._stale = True

    def mark_stale(self) -> None:
        self._stale = True

    def prepare(self) -> tuple[int, ...]:
        """Before any gather. The host reads which buckets must travel as they are, and returns them."""
        if self._stale and self._buckets:
            flags = torch.zeros(len(self._buckets), dtype=torch.int32, device=self._device)
            for index, bucket in enumerate(self._buckets):
                if index in self._overflowed and self._rounds % RETRY_EVERY:
                    flags[index].fill_(1)
                elif bucket.code is not None:
                    flags[index].copy_(bucket.encode())
            self._everyone.all_reduce(flags, "max").wait()
            overflowed = tuple(index for index, flag in enumerate(flags.tolist()) if flag)
            for index, bucket in enumerate(self._buckets):
                bucket.code_fits = index not in overflowed
            if len(overflowed) != len(self._overflowed):
                message = "%d of %d buckets have too many rare exponents, and are gathered uncoded."
                log.info(message, len(overflowed), len(self._buckets))
            self._overflowed = overflowed
            self._rounds = self._rounds + 1
        self._stale = False
        return self._overflowed
