"""A rank's rows of any step's batch: a function of the config, the data and the origin."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cached_property

import numpy as np

from pretrain.config import Config
from pretrain.data.batch import Batch
from pretrain.data.corpus import Corpus, read_rows
from pretrain.data.length import global_batch, sequence_length
from pretrain.data.objectives import with_objective
from pretrain.data.order import Origin
from pretrain.data.sample_order import SampleOrder
from pretrain.data.tokens.stream import Stream, scored_targets
from pretrain.data.transforms import Transforms

__all__ = ["Loader", "Origin"]

PEEK_SECONDS = 0.1  # a slower read must not hold up the step that is running


class Loader:
    """`rows_of` maps a global batch's size to this rank's rows; the default takes them all."""

    def __init__(
        self, config: Config, corpus: Corpus, origin: Origin, rows_of: Callable[[int], range] = range
    ) -> None:
        self.config = config
        self.rows_of = rows_of
        self._corpus = corpus
        self._order = SampleOrder(config, origin, corpus.training)
        self._streams = [corpus.training[name] for name in config.data.source_names]
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="loader")
        self._ahead: dict[int, Future[Batch]] = {}

    def batch(self, step: int) -> Batch:
        """Also starts to read the next step's."""
        batch = self._ahead[step].result() if step in self._ahead else self.read(step)
        self._ahead = {step + 1: self._thread.submit(self.read, step + 1)}
        return batch

    def peek(self, step: int) -> Batch | None:
        """The batch that is being read ahead, if it is ready soon. An error is left for `batch` to raise."""
        ahead = self._ahead.get(step)
        if ahead is None or not wait([ahead], PEEK_SECONDS).done or ahead.exception():
            return None
        return ahead.result()

    def place(self, step: int, row: int) -> tuple[int, Stream, int, int]:
        """A row of the global batch: its source and stream, its position there, and its targets."""
        source, sample = self._order.at(step, row)
        stream = self._streams[source]
        return source, stream, *stream.sample(sample, sequence_length(self.config, step))

    def read(self, step: int) -> Batch:
        config = self.config
        seq_len = sequence_length(config, step)
        size = global_batch(config, step)
        mine = self.rows_of(size)
        sources = []
        rows = []
        for row in mine:
            source, stream, position, targets = self.place(step, row)
            sources.append(source)
            rows.append((stream, position, targets))
        # A short sample is padded with the text after it, unscored. A run of one id would skew a router.
        padded = [(stream, start, min(seq_len, stream.size - 1 - start)) for stream, start, _ in rows]
        tokens, starts = read_rows(padded, seq_len, config.data.mask_documents)
        scored = scored_targets(rows, seq_len) if any(stream.is_masked for stream in self._streams) else None
        batch = Batch(step, size, mine.start, tokens, np.array(sources, np.int64), starts, scored)
        if config.data.transform_names:
            self._transform(batch, [targets for _, _, targets in rows])
        return with_objective(config, batch)

    @cached_property
    def _transforms(self) -> Transforms:
        """Not built before a batch is read, since counting samples needs no plugin."""
        return Transforms(self.config, self._corpus)

    def _transform(self, batch: Batch, targets: list[int]) -> None:
        """In place, and without a short sample's padding. The first row is also checked to repeat."""
        names = self.config.data.source_names
        for row, (source, count) in enumerate(zip(batch.sources, targets, strict=True)):
            number = self._order.given_before(batch.step, batch.first_row + row)
            starts = None if batch.document_starts is None else batch.document_starts[row, :count]
            ids = batch.tokens[row, : count + 1]
            self._transforms.apply(names[source], number, ids, starts, twice=row == 0)

    def cursors(self, step: int, skip: int = 0) -> dict[str, int]:
        """Samples that each source has given before `step`, once `skip` more batches are passed over."""
        return self._order.cursors(step + skip)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
