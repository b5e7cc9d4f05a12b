from benchmarks.gpu import RACES, Turn, report

GIB = 2**30


def verdicts(ours, muon, adamw, name="124M"):
    lines = report(RACES[name], {"ours": ours, "muon": muon, "adamw": adamw})
    return [line.endswith("met]") for line in lines if "[target" in line]


def test_each_target_is_judged_by_its_own_figure():
    """In order: the speeds against Muon and AdamW, the memory, and the cold and warm first steps."""
    ours = [Turn(25, [1.0, 9.0], 10 * GIB), Turn(8, [1.0], 10 * GIB)]
    muon, adamw = [Turn(99, [1.06], 5 * GIB)], [Turn(99, [1.01], 11 * GIB)]
    assert verdicts(ours, muon, adamw) == [True, True, True, True, True]
    assert verdicts(ours, adamw, muon) == [False, True, False, True, True]
    assert verdicts(ours[::-1], muon, [Turn(99, [0.99], 11 * GIB)]) == [True, False, True, True, False]
    assert verdicts([Turn(31, [1.0], 12 * GIB), ours[1]], muon, adamw, "MoE/4") == [False, False, False, True]


def test_a_quick_race_judges_only_the_speed_against_muon():
    turns = {"ours": [Turn(99, [1.0], GIB, replayed=True)], "muon": [Turn(99, [1.04], 2 * GIB)]}
    assert list(report(RACES["124M"], turns)) == [
        "1,000.0 ms a step, 65,536 tokens/s, replayed as graphs",
        "1.040× the peer with muon (1,040.0 ms, 2.0 GiB) [target 1.05×: MISSED]",
        "1.0 GiB",
    ]
