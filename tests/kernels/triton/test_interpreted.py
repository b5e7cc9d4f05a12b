"""Each Triton kernel in the interpreter, against float64."""

import random
from unittest.mock import patch

import pytest
import torch

from pretrain import kernels
from pretrain.comm.coding import encode_
from pretrain.config.newton_schulz import PRESETS
from pretrain.doctor import kernels as check
from pretrain.kernels.blocks import chosen_blocks
from pretrain.kernels.ops.attention import KernelOptions, backward_call
from pretrain.kernels.ops.newton_schulz import plain_newton_schulz_
from pretrain.kernels.registry import PLAIN
from pretrain.kernels.samples import ALIGNED, Samples
from pretrain.model.cache import KeyValueCache
from pretrain.sharding.code_layout import CODE_SEGMENT, code_sizes
from tests.support import triton
from tests.support.triton import CPU, GROUPED, KERNELS, WITH_OPTIONS

pytest.importorskip("triton")
SMALL, LARGE = 64 * 1024, 227 * 1024  # shared memory, which chooses the tiles


@pytest.fixture(scope="module")
def run():
    with triton.worker(triton.interpret) as run:
        yield run


@pytest.mark.parametrize("name", sorted(KERNELS))
def test_odd_strided_single_and_empty_inputs(run, name):
    for dtype, rows, width in (torch.float32, 19, 83), (torch.bfloat16, 19, 83), (torch.float32, 1, 1):
        assert not any(run(triton.sample_faults, name, dtype, rows, width, SMALL))
    assert not any(run(triton.sample_faults, name, torch.bfloat16, 0, 64, SMALL))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*sorted(KERNELS), "orthogonalize_"])
def test_the_start_up_check_passes_a_sound_kernel(run, name):
    """With bf16 rounded as on a GPU. A false alarm would cost every user that kernel."""
    for size in (37, 83), ALIGNED:
        assert not any(run(triton.sample_faults, name, torch.bfloat16, *size, LARGE))


@pytest.mark.parametrize(
    ("name", "rows", "width"),
    [
        ("symmetric_matmul", 261, 5),
        ("grouped_matmul", 451, 131),  # more than one band of tiles
        ("grouped_weight_gradient_", 41, 201),
        ("logit_statistics", 3, 8193),
        ("logit_statistics", 1, 4096),
        ("logit_gradient_", 3, 8193),
        ("loss_and_gradient_", 3, 2 * 8192 + 3),
        ("loss_and_gradient_", 3, 8193),  # the padding alone is in the last block
        ("soft_statistics", 3, 6200),
        ("soft_statistics", 1, 3072),  # the teacher's columns fill one block
        ("distilled_gradient_", 3, 6200),
        ("dropout_add_forward", 2, 2**15 + 5),
        ("add_rms_norm_forward", 3, 5001),
        ("norm_rope_forward_", 2, 1201),  # several programs share a token's heads
        ("norm_rope_backward_", 2, 1201),
        ("blend_backward", 3, 2051),
        ("gated_rows_backward", 2, 4 * 2051),
        ("permute_forward", 5, 2051),
        ("combine_forward", 5, 2051),
        ("combine_backward", 5, 2051),
        ("embedding_backward_", 150, 515),
        ("transpose_bytes", 131, 261),
    ],
)
def test_sizes_beyond_one_tile(run, name, rows, width):
    assert not any(run(triton.sample_faults, name, torch.float32, rows, width, SMALL))


@pytest.mark.parametrize("name", WITH_OPTIONS)
def test_the_options_that_only_some_models_give(run, name):
    for dtype in torch.float32, torch.bfloat16:
        assert not any(run(triton.option_faults, name, dtype, 11, 83, SMALL))
    if name.startswith("lo"):  # beyond one tile
        assert not any(run(triton.option_faults, name, torch.float32, 2, 8195, SMALL))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["attention_forward", "attention_backward"])
def test_the_start_up_check_passes_the_options_of_sound_attention(run, name):
    for size in (37, 83), ALIGNED:
        assert not any(run(triton.option_faults, name, torch.bfloat16, *size, LARGE))


def test_the_padding_of_the_logits_stays_zero_and_counts_for_nothing(run):
    logits = torch.nn.functional.pad(Samples(CPU, torch.float32).values(4, 21) - 30, (0, 11))
    call = logits, 21, torch.tensor([20, 21, 31, -1]), torch.ones(4), 0.1
    for cap in None, 40.0:
        assert run(triton.call_fault, "loss_and_gradient_", (*call, cap), SMALL) is None


def other_heads_after_rope(name):
    for call in Samples(CPU, torch.float32, 3, 16).calls(name):
        if (whole := call[0]._base) is not None:
            before = whole[:, :, ::4].clone()
            triton.offered(SMALL)[name](*call)
            yield torch.equal(whole[:, :, ::4], before)


@pytest.mark.parametrize("name", ["norm_rope_forward_", "norm_rope_backward_"])
def test_rope_leaves_the_other_heads_of_a_joined_projection(run, name):
    assert set(run(collected, other_heads_after_rope, name)) == {True}


@pytest.mark.parametrize("name", GROUPED)
def test_the_start_up_samples_reach_the_tma(run, name):
    assert not any(run(triton.sample_faults, name, torch.bfloat16, *ALIGNED, LARGE, True))


def test_the_tma_adds_biases(run):
    assert not any(run(triton.option_faults, GROUPED[0], torch.bfloat16, 19, 256, LARGE, True))


def grouped_calls(counts, inputs, outputs, parts, dtype=torch.bfloat16):
    samples, rows, shape = Samples(CPU, dtype), sum(counts), (parts * len(counts), outputs, inputs)
    x, grad, counts = (
        samples.values(rows, inputs),
        samples.values(rows, parts * outputs),
        torch.tensor(counts),
    )
    return [
        ("grouped_matmul", (x, samples.values(*shape), counts, False)),
        ("grouped_matmul", (grad, samples.values(*shape), counts, True)),
        ("grouped_weight_gradient_", (samples.sums(*shape), grad, x, counts)),
    ]


@pytest.mark.parametrize("size", [([900, 0, 1, 128], 264, 8, 1), ([64, 3], 8, 512, 2), ([3, 2], 8, 264, 1)])
def test_the_tma_beyond_one_tile_and_one_band(run, size):
    assert not any(run(triton.call_fault, name, call, LARGE, True) for name, call in grouped_calls(*size))


def declines(name, call):
    return triton.offered(LARGE, True)[name](*call) is NotImplemented


@pytest.mark.parametrize(
    "size",
    [([3, 2], 12, 8, 1), ([3, 2], 8, 72, 2), ([0, 0], 8, 8, 1), ([3, 2], 8, 8, 1, torch.float32)],
    ids=str,
)
def test_the_pointer_kernels_take_what_the_tma_declines(run, size):
    for name, call in grouped_calls(*size):
        assert run(declines, name, call) and run(triton.call_fault, name, call, LARGE) is None


def test_the_tma_declines_a_base_that_is_not_aligned(run):
    name, (x, *others) = grouped_calls([3, 2], 8, 8, 1)[0]
    assert run(declines, name, (x.new_zeros(41)[1:].view(5, 8), *others))


@pytest.mark.parametrize(
    ("capability", "hip", "served"),
    [
        ((8, 9), None, False),
        ((9, 0), None, True),
        ((10, 0), None, True),
        ((12, 0), None, False),
        ((9, 4), "7", False),
    ],
)
def test_which_gpus_get_the_tma(run, capability, hip, served):
    assert run(tma_offers, capability, hip) == (GROUPED if served else [])


def tma_offers(capability, hip):
    from pretrain.kernels.backends.triton import tma as tma

    with patch("torch.cuda.get_device_capability", return_value=capability), patch("torch.version.hip", hip):
        return list(tma.load(torch.device("cuda")))


def first_expert_beside(poison, tma):
    """What the expert of the first 70 rows gets."""
    for name, call in grouped_calls([70, 30], 16, 16, 1):
        for x in call[:3]:
            if x.dim() == 2:
                x[70:] = poison
        out = triton.offered(LARGE, tma)[name](*call)
        yield call[0][0] if out is None else out[:70]


@pytest.mark.parametrize("tma", [False, True])
def test_an_expert_never_sees_the_rows_of_the_next(run, tma):
    clean, *others = (run(collected, first_expert_beside, x, tma) for x in (0, torch.nan, torch.inf))
    assert all(all(map(torch.equal, clean, other)) for other in others)


def faults_with_few_programs(name):
    from pretrain.kernels.backends.triton import norms, rope

    with patch.object(norms, "_PARTIAL_SUMS", 2), patch.object(rope, "_PARTIAL_SUMS", 3):
        return triton.sample_faults(name, torch.float32, 7, 1027, SMALL)


@pytest.mark.parametrize("name", ["rms_norm_backward", "layer_norm_backward", "norm_rope_backward_"])
def test_a_program_sums_the_weight_gradient_of_many_tokens(run, name):
    assert not any(run(faults_with_few_programs, name))


@pytest.mark.parametrize("seed", range(8))
def test_attention_under_random_masks(run, seed):
    dtype, tile = (torch.bfloat16, 128) if seed % 4 == 3 else (torch.float32, 32)
    choose, samples = random.Random(seed), Samples(CPU, dtype)
    queries, keys, size = (
        choose.randint(tile, 3 * tile),
        choose.randint(tile, 3 * tile),
        choose.randint(3, 20),
    )
    offset = choose.choice([0, choose.randint(1, keys), 2**40])
    jumps = samples.integers(0, 25, 1, queries) == 0
    first = (jumps * choose.randint(5, 40) + choose.randint(0, 1)).cumsum(1).int() - choose.randint(0, 30)
    (grad, q), (k, v) = samples.values(2, 1, queries, 2, size), samples.values(2, 1, keys, 1, size)
    shared_memory = choose.choice([SMALL, LARGE])
    assert (
        run(triton.call_fault, "attention_forward", (q, k, v, first, KernelOptions(offset)), shared_memory)
        is None
    )
    out, lse = PLAIN["attention_forward"](q, k, v, first, KernelOptions(offset))
    call = grad, q, k, v, out, lse, first, KernelOptions(offset)
    assert run(triton.call_fault, "attention_backward", call, shared_memory) is None


@pytest.mark.parametrize(("queries", "block"), [(97, 37), (50, 7)])
def test_sparse_attention_beyond_one_tile(run, queries, block):
    samples, keys = Samples(CPU, torch.float32), 101
    q, (k, v) = samples.values(1, queries, 2, 5), samples.values(2, 1, keys, 1, 5)
    first = torch.where(torch.arange(keys - queries, keys) < 9, 0, 9)[None]
    call = q, k, v, chosen_blocks(q, k, first, block, 1), KernelOptions(keys - queries, block=block)
    assert run(triton.call_fault, "attention_forward", call, SMALL) is None
    assert run(triton.call_fault, "attention_backward", backward_call(samples, *call), SMALL) is None


def generate_with_a_cache(prompts, steps):
    """Each step's output, and whether the kernel read the keys and values where the cache holds them."""
    from pretrain.kernels.backends.triton import attention

    samples, cache = Samples(CPU, torch.float32), KeyValueCache()
    for row, length in enumerate(prompts):
        cache.refill(row, length * [0])
    outputs, in_place = [], []

    def kernel(q, k, v, first):
        with patch.object(attention._forward, "run", side_effect=attention._forward.run) as launch:
            out = kernels.attention(q, k, v, first)
        for call in launch.call_args_list:
            in_place.append([x.data_ptr() for x in call.args[1:3]] == [k.data_ptr(), v.data_ptr()])
        return out

    for _ in range(steps):
        with cache.adding(torch.zeros(len(prompts), 1, dtype=torch.long)) as (ids, _):
            q, k, v = samples.values(1, ids.shape[1], 8, 16).split([4, 2, 2], 2)
            outputs.append(cache.attend("layer", q, k, v, None, kernel))
    return outputs, in_place


@pytest.mark.parametrize("prompts", [(5, 5), (19, 2, 7)], ids=str)
def test_batched_generation_reads_the_cache_where_it_lies(run, prompts):
    outputs, in_place = run(triton.with_kernels, generate_with_a_cache, prompts, 3)
    assert in_place == (len(prompts) + 3) * [True]
    torch.testing.assert_close(outputs, run(generate_with_a_cache, prompts, 3)[0])


def decoded(codes, length):
    bits = torch.zeros(len(codes), length, dtype=torch.int16)
    assert triton.offered(SMALL)["decode_weights_"](bits, codes) is None
    return bits


def comes_back(run, shards):
    codes = torch.empty(len(shards), sum(code_sizes(shards.shape[1])), dtype=torch.uint8)
    assert not any(map(encode_, codes, shards)), "the escapes overflowed"
    return torch.equal(run(decoded, codes, shards.shape[1]), shards.view(torch.int16))


def test_the_decoder_restores_every_value_from_a_window_and_every_exponent_from_the_escapes(run):
    every_value = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    assert comes_back(run, every_value.view(2, -1))
    among_ones = torch.ones(1024, 20, dtype=torch.bfloat16)
    among_ones[:, 7] = every_value[::63][:1024]
    assert comes_back(run, among_ones.view(2, -1))


@pytest.mark.parametrize("seed", range(4))
def test_the_decoder_takes_any_length_however_the_encoder_divided_its_work(run, seed, monkeypatch):
    monkeypatch.setattr("pretrain.comm.coding.ELEMENTS_AT_ONCE", (1 + seed % 2) * CODE_SEGMENT)
    generator = torch.Generator().manual_seed(seed)
    length = 64 * int(torch.randint(130, 300, (), generator=generator))
    assert comes_back(run, (torch.randn(1 + seed, length, generator=generator) * 1e5**seed).bfloat16())


def products_in_attention(first, block=None):
    from triton.runtime.interpreter import InterpreterBuilder

    x, offered = torch.ones(1, 256, 1, 16), triton.offered(SMALL)
    dot = InterpreterBuilder.create_dot
    with patch.object(InterpreterBuilder, "create_dot", autospec=True, side_effect=dot) as spy:
        mask = first, KernelOptions(0, block=block)
        offered["attention_backward"](x, x, x, x, *offered["attention_forward"](x, x, x, *mask), *mask)
    return spy.call_count


def test_attention_skips_the_blocks_between_documents_and_those_not_chosen(run):
    documents = torch.arange(256, dtype=torch.int32)[None] // 32 * 32
    x, dense = Samples(CPU, torch.float32).values(1, 256, 1, 4), run(products_in_attention, None)
    assert run(products_in_attention, documents) < dense / 4
    assert run(products_in_attention, chosen_blocks(x, x, None, 32, 1), 32) < 0.7 * dense


def run_layer(dtype, masked):
    return check.layer(CPU, dtype, masked)()


@pytest.mark.parametrize(("dtype", "masked"), [(torch.float32, True), (torch.bfloat16, False)])
def test_autograd_through_every_op(run, dtype, masked):
    found = run(triton.with_kernels, run_layer, dtype, masked)
    assert not any(check.layer_faults(found, dtype, masked))


def orthogonalised(matrix, steps, dtype):
    kernels.newton_schulz_(matrix, steps, dtype)
    return matrix


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_newton_schulz_on_a_skewed_spectrum(run, dtype, tolerance):
    left, _, right = torch.linalg.svd(Samples(CPU, torch.float32).values(135, 170), full_matrices=False)
    matrix, steps = left / torch.arange(1, 136) @ right, [(3.4445, -4.775, 2.0315)] * 5
    exact = matrix.double()
    plain_newton_schulz_(exact, steps, torch.float64)
    found = run(triton.with_kernels, orthogonalised, matrix, steps, dtype)
    assert (found - exact).norm() < tolerance * exact.norm()


def errors_in_fp16_and_bf16(matrix):
    steps, matrix = PRESETS["simple"], matrix.bfloat16().float()
    exact, in_fp16, in_bf16 = matrix.double(), matrix.clone(), matrix.clone()
    plain_newton_schulz_(exact, steps, torch.float64)
    offered, coefficients = triton.offered(LARGE), [number for step in steps for number in step]
    assert offered["orthogonalize_"]([in_fp16], coefficients, torch.bfloat16) is None
    PLAIN["orthogonalize_"]([in_bf16], coefficients, torch.bfloat16)
    assert torch.equal(in_fp16, in_fp16.bfloat16().float()) and torch.linalg.matrix_norm(in_fp16, 2) < 1.25
    return (in_fp16 - exact).norm(), (in_bf16 - exact).norm()


@pytest.mark.parametrize("shape", [(67, 131), (131, 67), (67, 67)])
@pytest.mark.parametrize("power", [0, 1.5, 4, torch.inf])  # from flat to rank one
def test_newton_schulz_in_fp16_is_bounded_and_more_exact_than_in_bf16(run, shape, power):
    left, _, right = torch.linalg.svd(Samples(CPU, torch.float32).values(*shape), full_matrices=False)
    in_fp16, in_bf16 = run(errors_in_fp16_and_bf16, 1e6 * left / torch.arange(1, 68) ** power @ right)
    assert in_fp16 < in_bf16


def takes_fp16(steps, dtype):
    coefficients = [number for step in steps for number in step]
    return triton.offered(LARGE)["orthogonalize_"]([], coefficients, dtype) is None


def test_fp16_is_only_for_the_simple_steps_in_bf16(run):
    assert [name for name, steps in PRESETS.items() if run(takes_fp16, steps[:5], torch.bfloat16)] == [
        "simple",
        "deepseekv4",
    ]
    assert not run(takes_fp16, PRESETS["deepseekv4"], torch.bfloat16)
    assert not run(takes_fp16, PRESETS["simple"], torch.float32)


def far_fault(name):
    with triton.only_last_programs(16):
        return check.far_fault(name, triton.offered(SMALL)[name], CPU)


def far_indexed_faults():
    """Kernels that reach far by an index or a stride. Only the pages that they touch take memory."""
    offered, x = triton.offered(SMALL), Samples(CPU, torch.bfloat16).values(3, 64)
    far, slots = x.new_empty(2**25 + 3, 64), 2**25 + torch.arange(3, dtype=torch.int32)[:, None]
    far[-3:] = x
    yield not torch.equal(offered["permute_forward"](x, slots, len(far))[-3:], x)
    yield not torch.equal(offered["combine_forward"](far, slots, None), x)
    apart = far.as_strided((3, 64), (2**30 + 16, 1)).copy_(x)
    exact, counts = x.double() @ x.double().T, torch.tensor([3])
    yield not torch.allclose(
        offered["grouped_matmul"](apart, apart[None], counts, False).double(), exact, 1e-2
    )
    total = torch.zeros(1, 64, 64)
    offered["grouped_weight_gradient_"](total, apart, apart, counts)
    yield not torch.allclose(total[0], x.float().T @ x.float(), atol=1e-5)
    yield not torch.equal(offered["logit_statistics"](apart, counts.repeat(3))[2], x[:, 3].float())


def collected(generator, *arguments):
    return list(generator(*arguments))


@pytest.fixture
def address_space():
    try:
        held = [torch.empty(2**32 + 2**20, dtype=torch.uint8) for _ in range(8)]
        held.clear()
    except RuntimeError:
        pytest.skip("cannot reserve 32 GiB of untouched memory")


@pytest.mark.parametrize("name", check.BY_ROW)
def test_offsets_past_32_bits(run, address_space, name):
    assert run(far_fault, name) == [None]


def test_indices_and_strides_past_32_bits(run, address_space):
    assert not any(run(collected, far_indexed_faults))
