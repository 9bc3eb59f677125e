"""Damaged pickles, XPlane files and Nsight exports, each read under a cap on memory and on CPU time."""

import contextlib
import gzip
import json
import pickle
import sqlite3

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import python

from opscope.reading.importers.plain_data import from_pickle

pytestmark = pytest.mark.long

CAPPED = """
import pathlib, resource, sys
from opscope.errors import OpscopeError
from opscope.reading.sources.inputs import Input
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (700 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
try:
    part = Input(path := pathlib.Path(sys.argv[1]), path.name).read()
    print("read:", sum(len(own["start"]) for table, own in part.batches if table == "spans"), *part.warnings)
except OpscopeError as error:
    print("refused:", error)
"""
MIB = 1 << 20


def outcome(path):
    return python("-c", CAPPED, path).stdout


def write(path, start, zeros=0):
    if path.suffix == ".gz":
        path.write_bytes(gzip.compress(start) + gzip.compress(bytes(MIB), 1) * (zeros // MIB))
    else:
        with path.open("wb") as file:
            file.write(start)
            file.truncate(len(start) + zeros)
    return path


def doubled(times):
    value = ()
    for _ in range(times):
        value = (value, value)
    return pickle.dumps(value, 2)[2:-1]


def endless():
    (entries := []).append(entries)
    return pickle.dumps({"entries": entries})


START = b"\x80\x02}X\x07\x00\x00\x00entries]s"
ENTRY = {"process_group": ["0"], "profiling_name": "nccl:all_reduce"}
DUMPS = {
    "deep key": (lambda: START + b")" + b"\x85" * 500_000 + b"Ns.", "nested more than 200"),
    "deep value": (lambda: START + b"K\1" + b"]" * 100_000 + b"a" * 99_999 + b"s.", "nested more than 200"),
    "doubling key": (lambda: START + doubled(60) + b"Ns.", "more values than"),
    "cycle": (endless, "nested more than 200"),
    "far memo": (lambda: START + b"r\xff\xff\xff\x7f", "cut short"),
    "long text": (lambda: START + b"X\xff\xff\xff\xffabc", "cut short"),
    "long bytes": (lambda: START + b"\x96" + (2**40).to_bytes(8, "little"), "damaged at byte 17"),
    "many dicts": (lambda: START + b"}" * 20_000_000, "more values than"),
    "many entries": (lambda: pickle.dumps({"entries": [ENTRY] * 1_000_000}), "200,000 entries"),
    "wrong type": (lambda: pickle.dumps({"entries": [ENTRY | {"seq_id": 10**30}]}), "entries[0].seq_id"),
    "version": (lambda: pickle.dumps({"version": "9.0", "records": []}), "has version 9.0"),
    "no entries": (lambda: pickle.dumps({"version": "2.4"}), "without its collectives"),
    "deep JSON": (lambda: b'{"version":"2.4","pg_config":' + b"[" * 1_000_000, "nested more than 200"),
    "wide JSON": (lambda: b'{"version":"2.4","pg_config":[' + b"[]," * 20_000_000, "more values than"),
    "cut JSON": (lambda: json.dumps({"entries": [ENTRY]}).encode()[:-3], "cut short"),
}


@pytest.mark.parametrize("case", DUMPS)
def test_a_damaged_dump_is_named_with_the_cause(tmp_path, case):
    content, cause = DUMPS[case]
    said = outcome(write(tmp_path / "dump_3", content()))
    assert cause in said and "rank 3 is unknown" in said


@pytest.mark.parametrize("name", ["dump_3", "dump_3.gz"])
def test_a_dump_that_ends_in_zeros(tmp_path, name):
    assert "64 MiB of zeros" in outcome(write(tmp_path / name, START, 900 * MIB))


@settings(max_examples=40, deadline=None)
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
        lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
        max_leaves=20,
    ),
    st.integers(2, 5),
)
def test_plain_data_is_unpickled_as_python_does(value, protocol):
    assert from_pickle(pickle.dumps([value, value], protocol)) == json.loads(json.dumps([value, value]))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, data, lacking=0):
    return varint(number << 3 | 2) + varint(len(data) + lacking) + data


NAME = field(2, b"/host:CPU")
LINE = field(2, b"python") + field(4, b"\x08\x01\x10\x01\x18\xc0\x84\x3d")
KIND = field(4, b"\x08\x01" + field(2, field(2, b"work")))
PLANE = field(1, NAME + field(3, LINE) + KIND)


@pytest.mark.parametrize("name", ["a.xplane.pb", "a.xplane.pb.gz"])
@pytest.mark.parametrize("cut", [b"", field(1, NAME, 800 * MIB)], ids=["between planes", "in a plane"])
def test_the_planes_before_a_tail_of_zeros_are_read(tmp_path, name, cut):
    said = outcome(write(tmp_path / name, PLANE + cut, 900 * MIB))
    assert said.startswith("read: 1 ") and "that are whole were read" in said


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (lambda: field(1, NAME + field(3, LINE + bytes(MIB)) + KIND), "a damaged part of its line python"),
        (lambda: field(1, NAME + bytes(20 * MIB)), "no event is left"),
        (lambda: field(1, NAME + b"\x3a\x00" * 10_000_000), "no event is left"),
        (lambda: PLANE + field(1, NAME, 2**40), "that are whole were read"),
        (lambda: PLANE + b"\x0a\x00" * 10_000_000, "more than 100,000 planes"),
        (lambda: PLANE + b"\x28\x01" * 10_000_000, "more than 100,000 planes"),
        (lambda: field(1, NAME + field(3, b"") * 200_000), "more than 100,000 threads"),
    ],
    ids=["zeros in a line", "zeros in a plane", "fields", "size", "planes", "unknown fields", "lines"],
)
def test_a_damaged_xplane_file(tmp_path, content, said):
    assert said in outcome(write(tmp_path / "a.xplane.pb", content()))


KERNELS = "CUPTI_ACTIVITY_KIND_KERNEL"
EXPORT = f"""
    CREATE TABLE StringIds(id, value); INSERT INTO StringIds VALUES (1, 'gemm');
    CREATE TABLE {KERNELS}(start, end, deviceId, streamId, globalPid, shortName, correlationId);
    INSERT INTO {KERNELS} VALUES (1, 9, 0, 7, 0, 1, 1);
"""
COUNT = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n {})"


def export(folder, more=""):
    with contextlib.closing(sqlite3.connect(folder / "run.sqlite")) as database:
        database.executescript(EXPORT + more)
    return folder / "run.sqlite"


def test_odd_values_cost_an_export_only_their_rows(tmp_path):
    times = ["1e30, 9", "1, 1e999", "NULL, 9", "'a', 'b'", "x'00', 9", "-9223372036854775808, 9"]
    rows = [f"({own}, 0, 7, 0, 1, 2)" for own in times] + ["(10, 19, 0, 7, 0, 1, 1e30)"]
    said = outcome(export(tmp_path, f"INSERT INTO {KERNELS} VALUES {', '.join(rows)}"))
    assert said.startswith("read: 2 ") and "left out 6 events" in said


@pytest.mark.parametrize(
    ("more", "said"),
    [
        (
            f"{COUNT.format('LIMIT 50000')} INSERT INTO {KERNELS} SELECT 1, 9, 0, 7, i << 24, 1, i FROM n",
            "more than 1,000 processes",
        ),
        (
            f"CREATE VIEW NVTX_EVENTS AS {COUNT.format('')} SELECT i start, i end, i globalTid FROM n",
            "read: 1",
        ),
        ("CREATE TABLE NVTX_EVENTS(globalTid, end, start AS (zeroblob(9e8)))", "has no column start"),
    ],
    ids=["processes", "endless view", "generated column"],
)
def test_an_export_that_would_take_for_ever(tmp_path, more, said):
    assert said in outcome(export(tmp_path, more))


@pytest.mark.parametrize("name", ["cut.sqlite", "cut.sqlite.gz"])
def test_an_export_that_ends_in_zeros(tmp_path, name):
    start = export(tmp_path).read_bytes()[:4096]
    assert "damaged or cut short" in outcome(write(tmp_path / name, start, 900 * MIB))
