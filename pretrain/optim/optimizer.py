"""The config's rule for the hidden matrices and AdamW for the rest, on this rank's shards."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from pretrain import kernels
from pretrain.arch.method import methods_in
from pretrain.arch.specs import state_name
from pretrain.data.length import total_steps
from pretrain.engine.engine import Engine
from pretrain.engine.graphs import Capturable, ReplayCheck
from pretrain.engine.pieces import Piece
from pretrain.kernels.ops.updates import rates
from pretrain.optim.hooks import OptimizerHooks
from pretrain.optim.offload import Offload
from pretrain.optim.owners import Owners
from pretrain.optim.peak import momentum_at
from pretrain.optim.rms import RmsMeter
from pretrain.optim.rules.base import Rates, ShardState, StepRates, build_rule
from pretrain.optim.rules.plugin_check import check_plugin_rule
from pretrain.registry import RULES, resolve


class Optimizer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        config = engine.config
        name = engine.config.optim.name
        self._offload = offload = Offload(engine)
        states = [ShardState.of(shard, config, offload.zeros) for shard in engine.shards]
        self._rules = {
            rule: build_rule(rule, config, engine.dtype) for rule in {name, *(state.rule for state in states)}
        }
        check_plugin_rule(config, engine.world.device, engine.dtype, engine.world.size)
        self._owners = Owners(engine, self._rules[name], offload) if RULES[name].whole_matrices else None
        methods = methods_in(config)
        self._hooks: list[OptimizerHooks] = [
            resolve(method.optimizer_hooks)(engine, states, offload)
            for method in methods
            if method.optimizer_hooks
        ]
        if any(method.replaces_weight_decay for method in methods):
            states = [state._replace(weight_decay=0.0) if state.rule == "muon" else state for state in states]
        self._states = states
        self._total_steps = total_steps(config)
        if engine.graphs.enabled:
            self._validate_graph()

    def pieces(self) -> list[Piece]:
        self._engine.wait_for_offloaded_state()
        sharded = [
            piece
            for state in self._states
            for slot, flat in state.slots.items()
            for piece in state.shard.pieces(state_name(state.shard.spec.name, slot), flat)
        ]
        return self._engine.placement.by_expert(sharded + (self._owners.pieces if self._owners else []))

    @torch.no_grad()
    def step(
        self,
        lr: float,
        grad_norm: float,
        count: int,
        measure: bool = False,
        momentum: float | None = None,
        missed: dict[str, int] | None = None,
    ) -> dict[str, float]:
        """Update number `count`, from 1. It uses up the gradients. `measure` returns each tensor's RMS.

        The default `momentum` is that of a run that has always had this config. `missed` has, by tensor, the
        updates from before it thawed.
        """
        engine = self._engine
        optim = self._engine.config.optim
        clip = min(1.0, optim.clip / (grad_norm + 1e-6)) if optim.clip else 1.0
        if momentum is None:
            momentum = momentum_at(engine.config, count, lr, count, self._total_steps)
        meter = RmsMeter(engine, measure)
        with engine.kernels.in_use(), engine.graphs.paused(measure):
            engine.graphs.run(self._capturable(meter), self._rates(clip, lr, count, momentum, missed or {}))
        engine.shards_changed()
        return meter.read()

    def _capturable(self, meter: RmsMeter) -> Capturable:
        return Capturable("The update", self, functools.partial(self._step, meter))

    def _rates(
        self, clip: float, lr: float, count: int, momentum: float, missed: dict[str, int]
    ) -> StepRates:
        device = self._engine.world.device
        betas = self._engine.config.optim.betas
        by_missed = {
            updates: Rates(rates(device, clip, lr, count - updates, betas, momentum))
            for updates in sorted({0, *missed.values()})
        }
        return StepRates(by_missed, missed)

    def _step(self, meter: RmsMeter, rates: StepRates) -> None:
        with self._engine.timer.phase("optimizer"):
            meter.before_step()
            for hooks in self._hooks:
                hooks.edit_gradients(rates.clip)
            for state in self._offload.states(self._states, slots_of=self._slots_in_prepare):
                self._rules[state.rule].prepare(state, rates.of(state.shard.spec.name))
            if self._owners:
                self._owners.run(rates)
            for hooks in self._hooks:
                hooks.edit_updates()
            for state in self._offload.states(self._states, master=True, slots_of=self._slots_in_step):
                with meter.updating(state.shard):
                    self._rules[state.rule].step(state, rates.of(state.shard.spec.name))
            for hooks in self._hooks:
                hooks.edit_weights()

    def _slots_in_prepare(self, state: ShardState) -> tuple[str, ...]:
        return self._rules[state.rule].slots_in_prepare(state)

    def _slots_in_step(self, state: ShardState) -> tuple[str, ...]:
        return self._rules[state.rule].slots_in_step(state)

    @torch.no_grad()
    def _validate_graph(self) -> None:
        """Checks the update's graph on random weights and gradients, and then puts everything back.

        A run makes its optimizer before it draws or loads its weights. All of the state is zero then, so the
        check needs no copy of it, neither on the device nor on the host.
        """
        engine = self._engine
        offload = self._offload
        slots = [[piece.data.view(-1)] for piece in self.pieces()]
        generator = torch.Generator(engine.world.device)

        # Offloaded state is made and read on the device too, which is far quicker at it than the host.
        def inputs(write_back: bool) -> Iterator[Tensor]:
            for state in offload.states(self._states, master=True, write_back=write_back):
                yield state.shard.master
                yield state.shard.gradient

        def zero_slots() -> None:
            for (flat,) in offload.stream(slots):
                flat.zero_()

        def prepare() -> None:
            generator.manual_seed(0)
            for flat in inputs(write_back=True):
                flat.normal_(std=0.02, generator=generator)
            zero_slots()
            engine.copy_master_to_params()

        def digest() -> Tensor:
            squares = [kernels.sum_of_squares(flat) for flat in inputs(write_back=False)]
            squares += [kernels.sum_of_squares(flat) for (flat,) in offload.stream(slots, write_back=False)]
            return torch.stack(squares) if squares else torch.zeros(1)  # a rank may hold no shard

        with engine.kernels.in_use():
            backups = {
                index: flat.to("cpu", copy=True)
                for index, flat in enumerate(inputs(write_back=False))
                if kernels.sum_of_squares(flat).item()
            }
            engine.graphs.dry_run(
                self._capturable(RmsMeter(engine, enabled=False)),
                self._rates(clip=0.5, lr=0.01, count=1, momentum=0.9, missed={}),
                ReplayCheck(prepare, digest),
            )

        zero_slots()
        for index, flat in enumerate(inputs(write_back=True)):
            if index in backups:
                flat.copy_(backups[index])
            else:
                flat.zero_()
        engine.copy_master_to_params()
