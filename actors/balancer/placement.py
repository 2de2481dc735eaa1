"""Which worker has each of one layer's experts. A layer takes as long as its busiest worker."""

from collections.abc import Sequence

from greenroom.spec.sizes import ceil_div

# A move costs the reading of an expert, and loads are noisy. So a layer is left alone within this much of
# an even split, and a swap must take half as much off its busiest worker.
TOLERANCE = 0.1


def place(loads: Sequence[float], owners: Sequence[str | None], workers: Sequence[str]) -> list[str]:
    """Each expert's next owner. Workers hold equal numbers of them, to within one, and as few move as may."""
    fewest, most = len(loads) // len(workers), ceil_div(len(loads), len(workers))
    held = {worker: [id for id, owner in enumerate(owners) if owner == worker] for worker in workers}
    by_count = sorted(workers, key=lambda worker: -len(held[worker]))
    room = {
        worker: most if rank < len(loads) % len(workers) else fewest for rank, worker in enumerate(by_count)
    }
    held = {worker: own[: room[worker]] for worker, own in held.items()}

    def load(worker: str) -> float:
        return sum(loads[id] for id in held[worker])

    homeless = set(range(len(loads))).difference(*held.values())
    for id in sorted(homeless, key=lambda id: (-loads[id], id)):
        held[min((worker for worker in workers if len(held[worker]) < room[worker]), key=load)].append(id)

    even = sum(loads) / len(workers)
    while load(busiest := max(workers, key=load)) > even * (1 + TOLERANCE):
        idlest = min(workers, key=load)
        gap = load(busiest) - load(idlest)
        swaps = (
            (min(loads[hot] - loads[cold], gap - loads[hot] + loads[cold]), hot, cold)
            for hot in held[busiest]
            for cold in held[idlest]
        )
        gain, hot, cold = max(swaps, default=(0.0, 0, 0))
        if gain <= even * TOLERANCE / 2:
            break
        held[busiest][held[busiest].index(hot)], held[idlest][held[idlest].index(cold)] = cold, hot
    owner_of = {id: worker for worker, own in held.items() for id in own}
    return [owner_of[id] for id in range(len(loads))]
