"""A machine that has other work changes no verdict."""

import textwrap

import numpy as np
import pytest
from handmade import Recording, at, store_of
from handmade_loops import kinds, shares
from recorded import record, write
from support import python

import opscope
from opscope.analysis.run.machine_load import measure_machine
from opscope.analysis.run.preemptions import find_preemptions
from opscope.analysis.run.step_kinds import detailed_sample
from opscope.analysis.run.steps import find_steps
from opscope.analysis.verdict.explain import explain
from opscope.formats.kinds import Gauge, Phase, SampleState


def preempt(run, start, end, lost, before=0):
    name = run.name(Gauge.PREEMPTED.value, category="opscope")
    run.add("gauges", start=at(start), name=name, value=1000 * before)
    run.add("gauges", start=at(end), name=name, value=1000 * (before + lost))


def steps_of(running, queued=0, asleep=0, ours=0, detailed=None, tiny_operators=0, is_placed=False):
    """Microseconds of each step. The wait for a CPU falls in our own work or ends a sleep, if it can."""
    run, now, on_cpu, in_line, was_detailed = Recording(info={"options": {}}), 0, 0, 0, True

    def read_gauges():
        readings = {Gauge.ON_CPU: on_cpu, Gauge.WAITING_FOR_CPU: in_line, Gauge.REFERENCE_LOOP: 5}
        for gauge, value in readings.items():
            run.add(
                "gauges", start=at(now), name=run.name(gauge.value, category="opscope"), value=1000 * value
            )

    read_gauges()
    for step, (work, wait, sleep, own) in enumerate(np.broadcast(running, queued, asleep, ours)):
        began = now
        if (detailed is None or step in detailed) != was_detailed:
            was_detailed = not was_detailed
            word = "on" if was_detailed else "off"
            run.add("marks", start=at(now), name=run.name(f"detail {word}", category="opscope"))
        if own:
            run.phase(Phase.OPSCOPE, now, now := now + own)
        if sleep:
            run.sample("main:2 listen:5", now, sleep + wait, SampleState.WAITING)
            now += sleep + wait
        model = now
        now += work + wait * (not sleep and not own)
        if was_detailed:
            for index in range(tiny_operators):
                run.span("aten::add", model + 10 * index, model + 10 * index + 10)
            run.span("aten::mm", model + 10 * tiny_operators, now)
        if is_placed:
            preempt(run, model + 10 * tiny_operators * was_detailed, now, wait, in_line)
        run.sample("main:3", model, now - model, SampleState.NATIVE)
        run.phase(Phase.FORWARD, model, now)
        run.phase(Phase.STEP, began, now, "step", step)
        on_cpu, in_line = on_cpu + work + max(own - wait, 0), in_line + wait
        read_gauges()
    return run


def test_a_step_that_never_stood_in_line_stands_for_those_that_did():
    queued = [0, 0, 4100, 4300, 9000, 0, 16000, 6000]
    store = store_of(steps_of([4000] * 8, queued, detailed={0, 1, 5}))
    assert detailed_sample(store, *find_steps(store)).unknown_share == 0
    # Steps that are as long with no such wait do other work.
    store = store_of(steps_of(np.add(4000, queued) * ([1] * 6 + [3] * 2), detailed={0, 1, 5}))
    assert detailed_sample(store, *find_steps(store)).unknown_share > 0.5


@pytest.mark.parametrize("queued", [[0, 0, 4000, 3000, 5000, 0, 4000, 4000], [0, 4000, 0, 0, 0, 4000, 0, 0]])
@pytest.mark.parametrize("is_placed", [False, True])
def test_dispatch_is_the_same_whether_light_or_detailed_steps_stood_in_line(queued, is_placed):
    calm, busy = (
        shares(steps_of([4000] * 8, own, detailed={0, 1, 5}, tiny_operators=100, is_placed=is_placed))
        for own in (0, queued)
    )
    assert busy["dispatch"] / (1 - busy["waiting for a CPU"]) == pytest.approx(calm["dispatch"], rel=0.05)


def test_a_detailed_step_that_stood_in_line_for_long_still_stands_for_its_kind():
    queued = [0, 0, 0, 0, 0, 20_000, 0, 0]
    calm, busy = (
        shares(steps_of([4000] * 8, own, detailed={0, 5}, tiny_operators=100)) for own in (0, queued)
    )
    assert busy["dispatch"] / (1 - busy["waiting for a CPU"]) == pytest.approx(calm["dispatch"], rel=0.05)


def test_a_wait_during_opscopes_own_work_is_not_the_steps():
    store = store_of(steps_of([1000] * 8, queued=15_000, ours=30_000))
    machine = measure_machine(store, *find_steps(store))
    assert machine.on_cpu + machine.waiting_for_cpu == pytest.approx(1e6)


def test_a_wait_to_be_woken_is_not_taken_from_the_work():
    found = shares(steps_of([1000] * 12, queued=900, asleep=100))
    assert "waiting for a CPU" not in found and found["arithmetic"] == pytest.approx(0.5)
    assert shares(steps_of([1000] * 12, queued=1000))["waiting for a CPU"] == pytest.approx(0.5)


@pytest.mark.parametrize("threads", [1, 4])
def test_several_compute_threads_on_a_busy_machine_are_pointed_out(threads):
    run = steps_of([1000] * 12, queued=1000)
    run.dimensions.processes[1].info["notes"] = [
        {"note": "threads", "threads": threads, "cpus": [0, 1, 2, 3]}
    ]
    (note,) = (own for own in explain(store_of(run)).warnings if "the machine is busy" in own)
    assert ("Its 4 compute threads spin" in note) == ("set_num_threads" in note) == (threads == 4)


def test_threads_that_stand_in_line_behind_each_other_are_no_busy_machine(tmp_path):
    pytest.importorskip("torch")
    program = """
        import os, threading, torch, opscope
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        model, inputs = torch.nn.Linear(512, 512).requires_grad_(False), torch.ones(512, 512)
        def serve():
            torch.set_num_threads(1)
            for _ in range(30):
                model(inputs)
        with opscope.profile("out"):
            threads = [threading.Thread(target=serve) for _ in range(3)]
            [thread.start() for thread in threads], [thread.join() for thread in threads]
    """
    python("-c", textwrap.dedent(program), cwd=tmp_path)
    warnings = " ".join(opscope.load(tmp_path / "out").explain().warnings)
    assert "3 of its threads take steps on 1 CPU." in warnings


def test_threads_that_take_turns_do_not_stand_in_line_behind_each_other(tmp_path):
    pytest.importorskip("torch")
    program = """
        import concurrent.futures, os, subprocess, sys, torch, opscope
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        model, inputs = torch.nn.Linear(512, 512).requires_grad_(False), torch.ones(1024, 512)
        pools = [concurrent.futures.ThreadPoolExecutor(1, "", torch.set_num_threads, [1]) for _ in range(3)]
        spin = "from select import select\\nwhile not select([0], [], [], 0)[0]: sum(range(1000))"
        with subprocess.Popen([sys.executable, "-c", spin], stdin=subprocess.PIPE), opscope.profile("out"):
            for pool in pools * 30:
                pool.submit(model, inputs).result()
    """
    python("-c", textwrap.dedent(program), cwd=tmp_path)
    assert "the machine is busy" in " ".join(opscope.load(tmp_path / "out").explain().warnings)


def test_a_write_that_hands_the_cpu_to_its_reader_gets_none_of_the_work_before_it(tmp_path):
    pytest.importorskip("torch")
    write(
        tmp_path,
        """
        import os
        while os.read(0, 1):
            sum(number for number in range(250_000))
        """,
        "reader.py",
    )
    program = """
        import os, subprocess, sys, torch
        torch.set_num_threads(1)
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        reader = subprocess.Popen([sys.executable, "reader.py"], stdin=subprocess.PIPE)
        os.nice(5)
        model = torch.nn.Linear(512, 512)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        def tally():
            return sum(number * number for number in range(150_000))
        def notify():
            os.write(reader.stdin.fileno(), b"x")
        for _ in range(100):
            model(torch.ones(64, 512)).mean().backward()
            optimizer.step()
            tally()
            notify()
    """
    findings = opscope.load(record(tmp_path, program).capture).explain().findings
    assert [(own["kind"], own["where"]["function"]) for own in findings] == [("host-work", "tally")]


def test_host_work_is_found_where_only_the_sum_of_the_waits_for_a_cpu_is_known():
    """Of the 3 ms that a step runs, two are host work. It stands in line four times as long."""
    run, steps = Recording(info={"options": {}}), 60
    for step in range(steps + 1):
        readings = {Gauge.ON_CPU: 3000 * step, Gauge.WAITING_FOR_CPU: 12_000 * step, Gauge.REFERENCE_LOOP: 5}
        for gauge, value in readings.items():
            name = run.name(gauge.value, category="opscope")
            run.add("gauges", start=at(15_000 * step), name=name, value=1000 * value)
    for step, start in enumerate(range(0, 15_000 * steps, 15_000)):
        run.phase(Phase.STEP, start, start + 15_000, "step", step)
        run.phase(Phase.FORWARD, start, start + 5000)
        run.span("aten::mm", start, start + 5000)
        run.sample("main:4 tally:20", start + 5000, 10_000)
    found = explain(store_of(run)).findings
    assert [own.kind for own in found] == ["host-work"]
    assert [own.gain for own in found] == pytest.approx([2 / 3], abs=0.01)


def model_and_tally(model, tally, lost_in_model, lost_in_tally):
    """In microseconds. The last two have an entry for each step."""
    run, now, in_line = Recording(info={"options": {}}), 0, 0
    for step, (first, second) in enumerate(zip(lost_in_model, lost_in_tally, strict=True)):
        start, between, now = now, now + model + first, now + model + first + tally + second
        run.phase(Phase.STEP, start, now, "step", step)
        run.phase(Phase.FORWARD, start, between)
        run.span("aten::mm", start, between)
        run.sample("main:4 tally:20", between, now - between)
        preempt(run, start, between, first, in_line)
        preempt(run, between, now, second, in_line + first)
        in_line += first + second
    return explain(store_of(run))


@pytest.mark.parametrize(
    "lost", [([4000] * 8, [8000] * 8), ([12_000] * 8, [0] * 8), ([0] * 8, [0, 24_000] * 4)]
)
def test_host_work_is_found_wherever_the_thread_lost_its_cpu(lost):
    (found,) = model_and_tally(1000, 2000, *lost).findings
    assert (found.kind, found.gain) == ("host-work", pytest.approx(2 / 3, abs=0.01))


def test_brief_host_work_is_not_blamed_for_the_waits_that_fell_in_it():
    verdict = model_and_tally(3000, 300, [0] * 8, [0, 9000] * 4)
    assert verdict.verdict == "healthy"
    found = {row.cause: row.share for row in verdict.budget}
    assert found["other host work"] / found["arithmetic"] == pytest.approx(0.1, rel=0.01)


def test_more_and_more_slow_steps_among_quick_ones_are_no_growing_work():
    quarters = ([1000, 1000, slow, slow, slow] for slow in (1200, 1900, 2600, 3300))
    assert kinds(steps_of([1000, *np.concatenate(list(quarters))])) == []
    assert kinds(steps_of(np.linspace(1000, 3300, 21))) == ["slowdown"]


def test_growing_work_on_a_busy_machine_is_not_laid_on_the_wait_that_grows_with_it():
    work = np.linspace(1000, 3300, 21).astype(int)
    (found,) = explain(store_of(steps_of(work, queued=3 * work, is_placed=True))).findings
    assert found.kind == "slowdown" and "more of forward" in found.evidence


def test_a_run_without_steps_knows_how_long_it_stood_in_line(tmp_path):
    pytest.importorskip("torch")
    program = """
        import os, subprocess, sys, time, torch, opscope

        torch.set_num_threads(1)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
        try:
            one = torch.ones(200, 200)
            with opscope.profile(sys.argv[1]):
                began, ran = time.perf_counter(), time.thread_time()
                while time.perf_counter() - began < 1:
                    one @ one
                print(1 - (time.thread_time() - ran) / (time.perf_counter() - began))
        finally:
            rival.kill()
    """
    done = python("-c", textwrap.dedent(program), tmp_path)
    budget = opscope.load(tmp_path).explain().budget
    found = sum(row["share"] for row in budget if row["cause"] == "waiting for a CPU")
    assert found == pytest.approx(float(done.stdout), abs=0.1)


def test_a_thread_that_is_woken_and_then_stands_in_line_has_lost_its_cpu(tmp_path):
    """A thread of the batch policy never takes the CPU from another when it wakes."""
    program = """
        import os, subprocess, sys, time, opscope

        def in_line():
            with open("/proc/thread-self/schedstat") as file:
                return int(file.read().split()[1])

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
        try:
            with opscope.profile(sys.argv[1]):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                before = in_line()
                for step in range(200):
                    time.sleep(1e-5)
                    opscope.step()
                print(in_line() - before)
        finally:
            for rival in rivals:
                rival.kill()
    """
    done = python("-c", textwrap.dedent(program), tmp_path)
    (steps,) = find_steps(store := opscope.load(tmp_path).store)
    lost = find_preemptions(store).within(steps.start, steps.end).sum()
    assert lost == pytest.approx(int(done.stdout), rel=0.25) and lost > steps.dur.sum() / 2


def test_with_full_detail_a_late_wait_for_a_cpu_has_its_place_even_if_only_steps_are_recorded(tmp_path):
    program = """
        import os, subprocess, sys, time, opscope

        def work(seconds):
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                sum(range(20_000))
                opscope.step()

        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with opscope.profile(sys.argv[1], only="steps", detail="all"):
            work(3.2)
            rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            try:
                before = time.monotonic_ns() - time.thread_time_ns()
                work(0.5)
                print(time.monotonic_ns() - time.thread_time_ns() - before)
            finally:
                rival.kill()
    """
    done = python("-c", textwrap.dedent(program), tmp_path)
    (steps,) = find_steps(store := opscope.load(tmp_path).store)
    lost = find_preemptions(store).within(steps.end[-1:] - 500_000_000, steps.end[-1:])[0]
    assert lost == pytest.approx(int(done.stdout), rel=0.25)


def test_operators_that_lost_their_cpu_are_no_slow_kernels(tmp_path):
    """Each product has a shape of its own, so no other call of it shows its true speed."""
    pytest.importorskip("torch")
    program = """
        import os, subprocess, sys, time, torch, opscope

        torch.set_num_threads(1)
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        weight = torch.ones(256, 256)
        rivals = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(3)]
        try:
            with opscope.profile(sys.argv[1], shapes=True):
                ran = time.thread_time()
                for step in range(24):
                    for rows in range(200 + step, 392, 24):
                        torch.ones(rows, 256) @ weight
                    opscope.step()
                print(time.thread_time() - ran)
        finally:
            for rival in rivals:
                rival.kill()
    """
    done = python("-c", textwrap.dedent(program), tmp_path)
    recording = opscope.load(tmp_path)
    (steps,) = find_steps(store := recording.store)
    at_work = steps.dur.sum() - find_preemptions(store).within(steps.start, steps.end).sum()
    assert at_work / 1e9 == pytest.approx(float(done.stdout), rel=0.25) and at_work < steps.dur.sum() / 2
    assert recording.explain().findings == []


@pytest.mark.parametrize(
    ("threads", "queued", "stalled", "expected"),
    [(4, 0.5, 15_000, 1 - 2 / 8), (4, 0.5, 1500, None), (4, 0.1, 15_000, None), (1, 0.5, 15_000, None)],
)
def test_compute_threads_that_wait_for_each_other_beside_another_program(threads, queued, stalled, expected):
    """Every other product waits for a thread that has no CPU. The rest take 1 ms."""
    pool = {"note": "threads", "threads": threads, "cpus": [0, 1, 2, 3]}
    notes = [
        {**pool, "running_ns": round(ready * (1 - queued)), "queued_ns": round(ready * queued)}
        for ready in (0, 10**9)
    ]
    run, now = Recording(info={"options": {}, "notes": notes}), 0
    for step in range(12):
        began = now
        for dur in (1000, stalled):
            detail = {"dims": [[250, 200], [200, 1000]], "types": ["float32"] * 2}
            run.span("aten::mm", now, now := now + dur, detail=detail)
        run.phase(Phase.STEP, began, now, "step", step)
        run.phase(Phase.FORWARD, began, now)
    found = [own for own in explain(store_of(run)).findings if own.kind == "thread-oversubscription"]
    assert [own.gain for own in found] == pytest.approx([expected] * bool(expected))
    assert all("set_num_threads(2)" in own.advice for own in found)
