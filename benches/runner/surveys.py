"""The rows that look for weak spots: every size, every channel, hard conditions, large counts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from .contenders import KIB, MIB, US, Contenders, Work
from .probe import Conditions
from .row import Row, Side, Versus

MODES = ("latency", "stream")

# The default path may be this much slower than the best channel forced by hand.
CLIFF = 1.15


def sweep(run: Contenders) -> Iterator[Row]:
    """64 B to 1 GiB in steps of eight, for the chart."""
    for transport, mode, step in product(("shm", "tcp"), MODES, range(9)):
        work = Work(transport, mode, 64 * 8**step)
        peers = [Versus(run.tensorpipe(work)), Versus(run.ucx(work))]
        point = (transport, work.size)
        yield Row(f"sweep-{work.name}", work.title, run.ours(work), peers, point=point)


def cliffs(run: Contenders) -> Iterator[Row]:
    """Host tensors of up to 32 KiB travel inline whatever is allowed, so we begin above that."""
    for transport, device, channels in (
        ("shm", "cpu", ("basic", "cma")),
        ("tcp", "cpu", ("basic", "stripes")),
        ("shm", "cuda", ("cuda-ipc", "cuda-memcpy")),
    ):
        for mode, step in product(MODES, range(1 if device == "cpu" else 0, 7)):
            source = "fresh" if device == "cpu" else "same"
            work = Work(transport, mode, 16 * KIB * 4**step, device, source)
            peers = [Versus(run.forced(work, *channels), must=1 / CLIFF)]
            yield Row(f"cliff-{work.name}", work.title, run.ours(work), peers)


def hard(run: Contenders) -> Iterator[Row]:
    """The cases that flatter nobody."""
    small = Work("shm", "latency", 64)
    medium, large = Work("shm", "stream", MIB), Work("shm", "stream", 64 * MIB)

    def row(case: str, work: Work, ours: Side, *peers: Side) -> Row:
        name = f"{case.lower().replace(' ', '-')}-{work.name}"
        return Row(name, f"{case}: {work.title}", ours, [Versus(peer) for peer in peers])

    denied = run.under(Conditions(wrapper=run.programs.rust("deny-cma")))
    for work in medium, large:
        yield row("CMA denied", work, denied.ours(work), denied.tensorpipe(work), denied.ucx(work))

    # Where cores are short, UCX's polling starves the other end, so it is compared asleep.
    longer = replace(run, seconds=max(run.seconds, 2))
    for case, short in (
        ("one core", run.under(Conditions(cores=1))),
        ("16 pairs on 2 cores", longer.under(Conditions(cores=2, copies=16))),
        ("busy machine", run.under(Conditions(cores=2, busy_processes=2))),
    ):
        for work in small, medium:
            peers = short.tensorpipe(work), short.ucx(work, sleeping=True)
            yield row(case, work, short.ours(work), *peers)

    crowded = longer.under(Conditions(cores=2, copies=16))
    for work in replace(small, source="fresh"), replace(medium, source="fresh"):
        asleep = Versus(crowded.ours(work, "--wait", "sleep", name="our own, sleeping"), must=1)
        title = f"16 pairs on 2 cores, adaptive: {work.title}"
        yield Row(f"adaptive-beside-sleep-{work.name}", title, crowded.ours(work), [asleep])

    for work in small, medium, large:
        peers = run.tensorpipe(work), run.ours(work, name="our own, on one thread")
        yield row("multi-threaded runtime", work, run.ours(work, "--threads", "2"), *peers)

    for work in replace(medium, source="allocated"), replace(large, source="allocated"):
        peers = run.tensorpipe(work), run.forced(work, "basic", "cma")
        yield row("new allocation", work, run.ours(work), *peers)


def scaling(run: Contenders) -> Iterator[Row]:
    """The cost of each item at ten times the usual count. A ratio near 1 is linear growth."""
    for what, usual in ("tensors", 10_000), ("lanes", 100), ("pipes", 100):
        many, few = ([run.rust("footprint", what, count)] for count in (10 * usual, usual))
        for cost, key in ("time", "us_each"), ("memory", "peak_kib_each"):
            peers = [Versus(Side(f"our own {usual:,}", few, key))]
            title = f"{cost} for each of {10 * usual:,} {what}"
            yield Row(f"{what}-{cost}", title, Side(US, many, key), peers)
