"""The validation loss of `+experiment=hybrid` beside that of `+experiment=tiny`, on the same seeds.

Both are narrowed, to about the same parameters, and have the same batches and schedule. Each one's rate is
chosen on seed 0.
"""

from statistics import mean

from benchmarks.sweeps import Runs, bracketed, parser_of

COMMON = "model.dim=64 data.tokenizer=bpe:1024 data.seq_len=64 train.precision=fp32"
ATTENTION = f"+experiment=tiny model.ffn_dim=192 {COMMON}"
HYBRID = f"+experiment=hybrid model.ffn_dim=166 model.rope_dim=4 {COMMON}"


def tuned(runs: Runs, words: str) -> str:
    losses = bracketed(lambda rate: runs.result(f"{words} optim.lr={rate} train.seed=0")["loss"], 0.02)
    print(words.split()[0], ", ".join(f"{loss:.3f} at {rate:g}" for rate, loss in losses.items()), flush=True)
    return f"{words} optim.lr={min(losses, key=losses.get)}"


def main() -> None:
    parser = parser_of(__doc__, "hybrid")
    parser.add_argument("--steps", type=int, default=450)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    runs = Runs(arguments)
    models = [tuned(runs, f"{words} train.steps={arguments.steps}") for words in (ATTENTION, HYBRID)]
    pairs = []
    for seed in range(arguments.seeds):
        attention, hybrid = (runs.result(f"{words} train.seed={seed}") for words in models)
        pairs.append((attention["loss"], hybrid["loss"], hybrid["seconds"] / attention["seconds"]))
        print("{}: attention {:.3f}, hybrid {:.3f}, in {:.2f}× the time".format(seed, *pairs[-1]), flush=True)
    means = map(mean, zip(*pairs, strict=True))
    print("mean: attention {:.3f}, hybrid {:.3f}, in {:.2f}× the time".format(*means))


if __name__ == "__main__":
    main()
