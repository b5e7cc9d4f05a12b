"""`pretrain.fit`"""

import gc
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from pretrain.api.runs import RunRecord, read_run
from pretrain.comm.environment import launched_rank, launched_size
from pretrain.comm.openmp import limit_spinning
from pretrain.compose.plugins import resolve_plugins
from pretrain.config import Config
from pretrain.config.plugins import unlisted
from pretrain.console import log, start_logging
from pretrain.errors import Failure, UserError
from pretrain.evaluate.tasks import is_task_file
from pretrain.launcher import local, training
from pretrain.plugins import loading
from pretrain.plugins.trust import check_task_files, trusting
from pretrain.run.directory import RunDirectory
from pretrain.run.signals import Signals, Stop

_this_process = threading.Lock()  # a rank sets the garbage collector and torch for the whole process
_console = threading.Lock()


def fit(config: Config, nproc: int | None = None, trust_plugins: bool = False) -> RunRecord:
    """Train or resume the run in `config.run.dir`, as `pretrain train --nproc` does."""
    if not isinstance(config, Config):
        raise UserError(f"fit takes a config, not {config!r:.80}. Make one with pretrain.load_config(...).")
    if nproc is not None and type(nproc) is not int:
        raise UserError(f"nproc={nproc!r:.80} is not a count of local ranks. Use one such as nproc=2.")
    size = local.world_size(nproc)
    signals = Signals(is_guest=True)
    limit_spinning()
    with ExitStack() as stack:
        stack.enter_context(trusting(trust_plugins))
        check_task_files(list(filter(is_task_file, config.eval.tasks)))
        named = list[str]() if config.plugin_hashes else None  # with hashes, they are loaded or stored
        config = config.replace(resolve_plugins(config.to_dict(), named, "This config"))
        # What another config's plugin, or an older edition of one, has patched here must not reach this run.
        in_use = {hash for _, hash in config.hashed_plugins}
        is_patched = loading.forgotten or any(
            plugin.source.hash not in in_use for plugin in loading.loaded.values()
        )
        launching = local.starts_ranks(nproc) or (
            bool(is_patched) and launched_size() == 1 and not unlisted(config)
        )
        if not launching:
            stack.enter_context(_this_process)
            stack.enter_context(_process_kept())
        stack.enter_context(_on_console())
        try:
            training.run_job(config, size, launching, signals)
        except Failure as failure:
            if str(failure):
                raise
            status = RunDirectory(config.run.dir).recorded_status()  # a rank has told it, and recorded it
            raise type(failure)(status.error or "A rank has failed. See its output.") from failure.__cause__
    if signals.stop == Stop.REQUESTED:
        raise KeyboardInterrupt
    if signals.stop:
        raise Failure(f"{config.run.dir} was saved and stopped by a signal. Call fit again to resume.")
    return read_run(config.run.dir)


@contextmanager
def _process_kept() -> Iterator[None]:
    import torch

    enabled = gc.isenabled()
    frozen = gc.get_freeze_count()
    deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        yield
    finally:
        if torch.are_deterministic_algorithms_enabled() != deterministic:
            torch.use_deterministic_algorithms(deterministic)
        gc.enable() if enabled else gc.disable()
        gc.freeze() if frozen else gc.unfreeze()


@contextmanager
def _on_console() -> Iterator[None]:
    """Messages go where the command's do, unless the caller or another thread's `fit` has seen to that."""
    if log.handlers or not _console.acquire(blocking=False):
        yield
        return
    level = log.level
    propagate = log.propagate
    start_logging(launched_rank() == 0)
    (handler,) = log.handlers
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
        _console.release()
