"""The `train` and `parallel` keys."""

from typing import Annotated, Literal, Self

from pydantic import model_validator

from pretrain.config.distill import DistillConfig
from pretrain.config.methods import ObjectiveConfig
from pretrain.config.roles import Role, keys_with
from pretrain.config.section import Count, NonNegative, Positive, Section, Size, Text, Texts

MICRO_BATCH = 8


class TrainConfig(Section):
    steps: Annotated[Size | None, Role.ONLY_TRAINING_READS | Role.LENGTH] = None
    """The run's length in updates. Give one of `steps`, `tokens`, `tokens_per_parameter` and `flops`;
    with none, the run takes 20 tokens a parameter."""
    tokens: Annotated[Size | None, Role.ONLY_TRAINING_READS | Role.LENGTH] = None
    """The run's length in tokens, rounded up to a whole step."""
    tokens_per_parameter: Annotated[Positive | None, Role.ONLY_TRAINING_READS | Role.LENGTH] = None
    """The run's length as a multiple of the parameter count, embeddings included."""
    flops: Annotated[Positive | None, Role.ONLY_TRAINING_READS | Role.LENGTH] = None
    """The run's length in FLOPs, as [MFU](performance.md#mfu) counts them, rounded up to a whole step."""
    global_batch: Size = 16
    """Sequences in a step, over all ranks. The ranks need not divide it."""
    micro_batch: Annotated[Size | Literal["auto"], Role.FREE] = MICRO_BATCH
    """The most sequences that a rank takes at once. Gradients accumulate over the rest. `auto` takes
    `plan`'s choice for the ranks and device of each start."""
    seed: Count = 0
    """Decides the initial weights, the data order and dropout."""
    precision: Literal["auto", "fp8", "bf16", "fp32", "fp64"] = "auto"
    """`auto` is `bf16` where the hardware has it, else `fp32`. Master weights, gradient sums and optimizer
    state stay in fp32. `fp8` is `bf16` with the blocks' matmuls in [fp8](gpu.md#fp8). `fp64` is for proofs:
    everything is float64."""
    kernels: Annotated[Literal["auto", "reference"], Role.FREE] = "auto"
    """`auto` takes the fused kernels for the device; `reference` is plain torch."""
    recompute: Annotated[Literal["none", "selective", "full"], Role.FREE | Role.ONLY_TRAINING_READS] = "none"
    """Trade time for memory: backward computes each feed-forward layer again (`selective`), or each block."""
    compile: Annotated[bool, Role.FREE | Role.ONLY_TRAINING_READS] = False
    """Run each block through `torch.compile`."""
    graph: Annotated[Literal["auto"] | bool, Role.FREE | Role.ONLY_TRAINING_READS] = "auto"
    """Replay steps on a GPU as CUDA graphs. Steps that cannot be captured run eagerly: `auto` says so, and
    `true` warns."""
    deterministic: Annotated[bool, Role.FREE] = False
    """On GPUs, use only kernels that repeat bit for bit. CPU kernels always do."""
    loss: Annotated[Text, Role.ONLY_TRAINING_READS] = "cross_entropy"
    """The loss that is minimised: `cross_entropy`, or a plugin's. The metrics stay cross-entropy."""
    z_loss: Annotated[NonNegative, Role.ONLY_TRAINING_READS] = 0.0
    """Weight of the logits' squared log-sum-exp. PaLM used 1e-4."""
    stop_at: Annotated[Count | None, Role.FREE | Role.ONLY_TRAINING_READS] = None
    """Save and stop after this step, with the schedule unchanged. 0 saves the initial state.
    Not saved."""
    objective: ObjectiveConfig = ObjectiveConfig()
    distill: Annotated[DistillConfig, Role.ONLY_TRAINING_READS] = DistillConfig()

    @property
    def micro_batch_size(self) -> int:
        """Training has replaced `auto` by now. The commands that plan nothing take the default for it."""
        return MICRO_BATCH if self.micro_batch == "auto" else self.micro_batch

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [f"train.{key}" for key in LENGTH_KEYS if getattr(self, key) is not None]
        if len(given) > 1:
            raise ValueError(f"{' and '.join(given)} each set the run's length. Set all but one to null.")
        return self


LENGTH_KEYS = keys_with(Role.LENGTH, TrainConfig)


class ParallelConfig(Section):
    auto: Annotated[bool, Role.ONLY_TRAINING_READS] = False
    """Each start takes `plan`'s [best layout](parallelism.md#choosing-a-layout) for its ranks and
    device, and the next best if memory runs out. Keys that you set are kept."""
    keep: Annotated[Texts, Role.ONLY_TRAINING_READS] = []
    """The keys that `auto` leaves alone, such as `parallel.tp`. Those that you set are added, so that a
    resumed run keeps them too; `[]` frees them again."""
    tp: Size = 1
    """Tensor parallelism: ranks that split the heads, feed-forward width and vocabulary.
    Must divide `model.heads`."""
    sequence: bool = True
    """Inside `tp`, also split norms, dropout and residuals along the sequence."""
    sequence_chunks: Size = 1
    """Above 1, sequence parallelism's collectives run in this many chunks, overlapped with the
    matmuls."""
    cp: Size = 1
    """Context parallelism: ranks that split each sequence."""
    cp_method: Literal["ring", "ulysses"] = "ring"
    """`ring` passes keys and values round the context ranks. `ulysses` trades positions for heads."""
    ulysses_size: Size | None = None
    """Context ranks in a group that trades heads; the groups form a ring. Must divide `cp` and
    `model.heads` / `tp`. Default: the most that do."""
    pp: Size = 1
    """Pipeline parallelism: ranks that split the layers."""
    pp_schedule: Literal["1f1b", "zero_bubble", "zbv"] = "1f1b"
    """`zero_bubble` defers the weight gradients into the pipeline's waits. `zbv` also gives each rank an
    early and a late stage."""
    interleave: Size = 1
    """Pipeline stages on each rank. Above 1, the schedule is interleaved. `zbv` always has two."""
    ep: Size = 1
    """Expert parallelism: data ranks that split the experts. Must divide their count and the experts'."""
    expert_buffer: Literal["auto"] | NonNegative = "auto"
    """The first size of `ep`'s [buffers](experts.md#expert-parallelism), as a multiple of an even load. They
    then follow the load, and no size changes the result. 0 takes exact sizes, which the host must read.
    `auto` is 1.5 on a GPU, and 0 on a CPU."""
    expert_chunks: Size | Literal["auto"] = "auto"
    """`ep`'s all-to-alls run in this many chunks, overlapped with the experts' matmuls. `auto` takes up to 4,
    by the size of a micro-batch."""
    shard: Literal["optimizer", "parameters"] = "optimizer"
    """What the data ranks split: master weights and optimizer state, or the weights and gradients as well."""
    shard_size: Size | None = None
    """Data and context ranks in a shard group; the groups are replicas. To shard within a node, give its
    GPUs divided by `tp`. Default: all."""
    overlap: bool = True
    """Reduce gradients during backward, and gather weights during forward."""
    offload: Literal["none", "optimizer"] = "none"
    """`optimizer` keeps the master weights and the optimizer's state [in host memory](gpu.md#offloading). It
    changes no bit."""
    reduce_dtype: Annotated[Literal["fp32", "bf16"], Role.RECORDED] = "fp32"
    """With `bf16`, gradients [travel in bf16](parallelism.md#slow-links), and are summed in fp32. It is for
    slow links between nodes. A resume may change it, which is recorded."""
    compress_gathers: bool = False
    """Gather bf16 weights in a lossless code of 72% of their size. It is for slow links between nodes."""
    place_experts: Annotated[bool, Role.ONLY_TRAINING_READS] = False
    """On resuming or branching, deal the experts out to the `ep` ranks by their recorded load."""
