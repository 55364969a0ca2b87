"""Time at tenfold steps. A factor of about 10 is linear."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from benchmarks.measure import duration, race, random_rows, report
from lightning_selective import GroupDRO, GroupFairness, SelectiveCurve, verdict
from lightning_selective.functional import selective_curves


def steps(what: str, sizes: Sequence[int], build: Callable[[int], Callable[[], object]], rounds: int = 3) -> None:
    times = [race(build(size), rounds=rounds)[0] for size in sizes]
    factors = ", ".join(f"{after / before:.1f}" for before, after in pairwise(times))
    report(f"{what}, {sizes[0]:,} to {sizes[-1]:,}", f"× {factors}  (ending at {duration(times[-1])})")


def run(device: str) -> None:
    rows = partial(random_rows, device=device)

    def epoch(batches: int, method: str) -> None:
        metric, batch = SelectiveCurve(4).to(device), rows(1)
        for _ in range(batches):
            getattr(metric, method)(*batch)
        metric.compute()

    def fairness(groups: int, classes: int) -> Callable[[], object]:
        return partial(GroupFairness(groups).to(device), *rows(10**4, classes, groups))

    def dro_step(groups: int) -> Callable[[], object]:
        logits, _, ids = rows(256, groups=groups)
        return partial(GroupDRO(groups).to(device), logits[:, 0], ids)

    many = [10, 100, 1000, 10_000]
    steps("curves: rows", [10**4, 10**5, 10**6, 10**7], lambda n: partial(selective_curves, *rows(n), 4))
    steps("curves of 1,000,000 rows: groups", many, lambda n: partial(selective_curves, *rows(10**6, groups=n), n))
    steps("curves of 100,000 rows: classes", many[:3], lambda n: partial(selective_curves, *rows(10**5, n), 4))
    steps(
        "verdict on 1,000,000 rows: groups",
        many,
        lambda n: partial(verdict, selective_curves(*rows(10**6, groups=n), n)),
        1,
    )
    steps("GroupFairness of 10,000 rows: groups", many, lambda n: fairness(n, 2))
    steps("GroupFairness of 10,000 rows: classes", many[:3], lambda n: fairness(4, n))
    steps("GroupDRO step: groups", many, dro_step)
    steps("update, then compute: batches of one row", [1000, 10_000, 100_000], lambda n: partial(epoch, n, "update"), 1)
    steps("forward each step: batches of one row", [100, 1000, 10_000], lambda n: partial(epoch, n, "forward"), 1)
