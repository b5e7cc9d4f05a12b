"""Which experts lie on which rank. Of E experts on n ranks, rank r holds the r-th E/n in physical order."""

from collections.abc import Sequence


def place_experts(loads: Sequence[float], ranks: int) -> list[int]:
    """The logical expert at each physical place. As in EPLB, the heaviest go to the lightest rank."""
    held: list[list[int]] = [[] for _ in range(ranks)]
    totals = [0.0] * ranks
    room = len(loads) // ranks
    for expert in sorted(range(len(loads)), key=lambda expert: -loads[expert]):
        rank = min((rank for rank in range(ranks) if len(held[rank]) < room), key=totals.__getitem__)
        held[rank].append(expert)
        totals[rank] += loads[expert]
    packed = [expert for local in held for expert in sorted(local)]
    return min(
        list(range(len(loads))),
        packed,
        key=lambda physical_to_logical: busiest_load(loads, physical_to_logical, ranks),
    )


def busiest_load(loads: Sequence[float], physical_to_logical: Sequence[int], ranks: int) -> float:
    """As a multiple of the even share."""
    room = len(loads) // ranks
    totals = [
        sum(loads[expert] for expert in physical_to_logical[at : at + room])
        for at in range(0, len(loads), room)
    ]
    return max(totals) * ranks / sum(totals) if any(totals) else 1.0
