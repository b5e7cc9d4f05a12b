"""A CUDA graph's rules on a CPU: ops and their arguments are recorded once, and a replay runs only those."""

import contextlib
import traceback
from unittest import mock

import torch
from torch._library.custom_ops import OPDEFS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from pretrain.comm.group import Group, Pending
from pretrain.engine import graphs

READS = {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "nonzero"}
OVERLAPPED = {f"pretrain_parallel::{name}" for name in ("all_reduce", "gather", "scatter")}
INSIDE_KERNELS = "cpu/wrappers.py", "ops/grouped_linear.py"  # a GPU's kernels read on the device


def install():
    """From now on, this process takes its CPU for a device with graphs."""
    graphs.RECORDERS["cpu"] = Recorder


class _Reads(TorchFunctionMode):
    def __init__(self, places):
        super().__init__()
        self.places = places

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in READS:
            caller = traceback.extract_stack(limit=2)[0]
            if not caller.filename.endswith(INSIDE_KERNELS):
                self.places.append(f"{caller.filename}:{caller.lineno}")
        return function(*args, **(kwargs or {}))


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class _Record(TorchDispatchMode):
    """Every tensor keeps its memory, as a graph's addresses do. What the recording wrote is undone."""

    def __init__(self):
        super().__init__()
        self.steps, self.undo = [], {}

    def remember(self, storage):
        if storage not in self.undo:
            with _disable_current_modes():
                self.undo[storage] = storage.clone()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function.name() in OVERLAPPED:  # a graph also holds the weight gradients that run beside these
            with self:
                return OPDEFS[function.name()]._init_fn(*args, **kwargs)
        given = dict(zip((each.name for each in function._schema.arguments), args, strict=False)) | kwargs
        for argument in function._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                for tensor in _tensors(given.get(argument.name)):
                    self.remember(tensor.untyped_storage())
        result = function(*args, **kwargs)
        if not function.is_view:
            args, kwargs, outputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))

            def again():
                for output, fresh in zip(_tensors(outputs), _tensors(function(*args, **kwargs)), strict=True):
                    output.copy_(fresh)

            self.steps.append(again)
        return result

    @contextlib.contextmanager
    def running(self):
        resize, launch = torch.UntypedStorage.resize_, Group.launch

        def recorded_resize(storage, size):
            self.remember(storage)
            self.steps.append(lambda: resize(storage, size))
            resize(storage, size)

        def recorded_launch(group, operation):
            """Nothing travels during a capture. Later ops do run here, so arriving counts must be valid."""
            with _disable_current_modes():
                inputs, outputs = ([x.detach() for x in xs] for xs in (operation.inputs, operation.outputs))
                for output in outputs:
                    if output.dtype == torch.int64:
                        self.remember(output.untyped_storage())
                        output.zero_()
            fixed, under_way = operation._replace(inputs=inputs, outputs=outputs), []
            self.steps.append(lambda: under_way.append(launch(group, fixed)))
            return Pending(lambda: self.steps.append(lambda: under_way.pop().wait()))

        try:
            with (
                mock.patch.object(torch.UntypedStorage, "resize_", recorded_resize),
                mock.patch.object(Group, "launch", recorded_launch),
                self,
            ):
                yield
        finally:
            for storage, before in self.undo.items():
                storage.resize_(before.nbytes()).copy_(before)


class Recorder:
    captures = replays = 0
    roomy = True

    def __init__(self, world):
        self.records = []

    @contextlib.contextmanager
    def watch(self):
        places = []
        with _Reads(places):
            yield places

    def capture(self, work):
        record = _Record()
        with record.running():
            work()
        self.records.append(record)
        Recorder.captures += 1

        @torch.no_grad()
        def replay():
            assert record in self.records, "a released graph was replayed"
            Recorder.replays += 1
            for step in record.steps:
                step()

        return replay

    def has_room(self):
        return self.roomy

    def release(self):
        self.records.clear()

    close = release
