"""One type of operator takes much of the step, at a small part of the rate that the machine has for it."""

from collections import defaultdict

from opscope.analysis.hardware.roofline import NEAR_THE_LIMIT, least_times
from opscope.analysis.hardware.work import Work, outermost_calls
from opscope.analysis.run.phases import read_detail
from opscope.analysis.run.selection import Selection
from opscope.analysis.verdict import thresholds
from opscope.analysis.verdict.budget import culprits
from opscope.analysis.verdict.budget.waste import model_call
from opscope.analysis.verdict.finding import Finding
from opscope.analysis.verdict.findings.precision import emulated
from opscope.analysis.verdict.findings.steady_work import SteadyWork
from opscope.units import counted, format_flops, format_share

_Slow = list[tuple[Work, float]]  # each with the least time that it needs


def find(steady: SteadyWork, observations: list[str]) -> Finding | None:
    """Only matrix work has a rate that every machine's libraries are known to come near."""
    run, store = steady.budget.run, steady.budget.run.store
    by_type: dict[str, _Slow] = defaultdict(list)
    explained = set(emulated(steady))
    for work in steady.works:
        if (
            work.is_matrix
            and work.dur >= thresholds.SHORTEST_KERNEL_NS * work.calls
            and work not in explained
        ):
            needs = least_times(store, work._replace(dtype=_judged_as(work)))
            if needs and (least := max(needs.values())) <= thresholds.SLOW_KERNEL * work.dur:
                name = (
                    read_detail(store, work.detail).get("op_type") or store.dimensions.names[work.name].name
                )
                by_type[str(name).removesuffix("_backward")].append((work, least))
    by_type = _recurring(steady, by_type) if by_type else {}
    if not by_type:
        return None
    name, slow = max(by_type.items(), key=lambda item: sum(work.dur for work, _ in item[1]))
    time, least = sum(work.dur for work, _ in slow), sum(least for _, least in slow)
    share = steady.share(time)
    # An engine may be slow at several, as at a convolution and at the product that is its gradient.
    every = [own for works in by_type.values() for own in works]
    gain = steady.gain(sum(work.dur - least / NEAR_THE_LIMIT for work, least in every))
    cause = f"{name} takes {format_share(share)} of the time, at {least / time:.0%} of this machine's limit."
    if others := [own for own in by_type if own != name]:
        share = steady.share(sum(work.dur for work, _ in every))
        cause += f" With the slow calls of {', '.join(others)}, it is {format_share(share)}."
    longest = max((work for work, _ in slow), key=lambda work: work.dur)
    has_a_fix = _judged_as(longest) != longest.dtype
    if (gain := min(gain, share)) < (thresholds.LEAST_GAIN if has_a_fix else thresholds.LEAST_OF_A_KERNEL):
        observations += [cause] if gain >= thresholds.LEAST_GAIN else []
        return None
    layers = {work.layer for work, _ in slow}
    layer = store.dimensions.layers[longest.layer].name if longest.layer else ""
    shapes = " x ".join(
        str(own).replace(" ", "") for own in read_detail(store, longest.detail)["dims"][:2] if own
    )
    within = counted(len(layers), "layer")
    evidence = (
        f"Its slow calls{f', in {within},' if any(layers) else ''} reach "
        f"{format_flops(sum(work.flops for work, _ in slow) * 1e9 / time)}/s. The longest has "
        f"{longest.dtype} inputs of {shapes}. The gain is that of reaching half of the limit, as tuned "
        "kernels do."
    )
    advice = "`opscope stats --by shape` shows which sizes are slow. Time another layout or type for those."
    if has_a_fix:
        advice = f"Keep these layers in float32: {name} has no quick kernel for {longest.dtype} here."
    where = culprits.place(store, model_call(steady.budget))._replace(rank=run.process.rank)
    where = where._replace(layer=layer or None) if 2 * longest.dur > time or len(layers) == 1 else where
    return Finding(
        "slow-kernel",
        share,
        cause,
        evidence,
        advice,
        where,
        {"operator": name},
        gain,
        is_at_most=not has_a_fix,
    )


def _recurring(steady: SteadyWork, by_type: dict[str, _Slow]) -> dict[str, _Slow]:
    """Few steps have shapes, so calls that stalled on the host could pass for a slow kernel.

    Any quick call speaks against that, one of the warm-up too. The slow ones must outnumber those by two.
    """
    store, steps = steady.budget.run.store, steady.budget.run.steps
    warm_up = Selection({steps.process: (int(steps.start[0]), steps.steady_window[0])})
    rows = store.rows(
        f"""WITH
            steady AS (SELECT name, detail, layer, dur FROM ({outermost_calls(store, steady.selection)})),
            means AS (SELECT name, detail, layer, avg(dur) AS mean FROM steady GROUP BY ALL),
            calls AS (
                SELECT *, true AS is_steady FROM steady UNION ALL
                SELECT name, detail, layer, dur, false FROM ({outermost_calls(store, warm_up)}))
            SELECT name, detail, layer, count_if(is_steady AND 2 * dur >= mean) AS slow,
                count_if(2 * dur < mean) AS quick
            FROM calls JOIN means USING (name, detail, layer)
            GROUP BY name, detail, layer HAVING quick = 0 OR slow - quick >= 2"""
    )
    alike, found = {row[:3]: row[3] for row in rows}, {}
    for name, slow in by_type.items():
        calls = {work: work.calls if work.on_device else alike.get(work[:3], 0) for work, _ in slow}
        if sum(calls.values()) >= min(2, steady.chosen.sum()):
            found[name] = [(work, least) for work, least in slow if calls[work]]
    return found


def _judged_as(work: Work) -> str:
    """Integers are meant to be at least as quick as float32, whose rate is known."""
    return "float32" if "int" in work.dtype else work.dtype
