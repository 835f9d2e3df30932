"""Reading raw logs: real captures, logs of known content, and damaged versions of both."""

import csv
import json
import os
import random
import re
import warnings
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

from jouleroute.energy.meters import find_meter, read_log
from jouleroute.energy.powermetrics import align
from jouleroute.errors import JouleRouteError
from standins import World
from standins.powermetrics import (
    PREAMBLE,
    durations,
    plist_entries,
    plist_sample,
    sections,
    text_sample,
)
from stored import STORED

START = 1_777_900_000.37


def samples(count, seed=0):
    """(end, elapsed, watts) of `count` samples."""
    rng = random.Random(seed)
    elapsed = list(islice(durations(0.1, rng), count))
    watts = [rng.randrange(500, 20_000) / 1000 for _ in elapsed]
    return list(zip(START + np.cumsum(elapsed), elapsed, watts))


def text_log(rows, **kind):
    return PREAMBLE + "".join(text_sample(e, s, sections(w, **kind)) for e, s, w in rows)


def plist_log(rows):
    return "\0".join(plist_sample(plist_entries(*row)) for row in rows)


def counter_log(rows, meter="nvml", unit="mJ", **more):
    header = {"format": 1, "meter": meter, "unit": unit, "columns": ["c"], "lag": 0, **more}
    return json.dumps(header) + "\n" + "".join(f"{START + t},{value}\n" for t, value in rows)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "capture.log"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_log(path)

    return read


@pytest.fixture(params=["text", "intel", "plist", "rapl", "nvml"])
def made(request, tmp_path):
    """A whole log in each format."""
    if request.param == "plist":
        return plist_log(samples(8)).encode()
    if request.param in ("text", "intel"):
        return text_log(samples(8), chip="intel" if request.param == "intel" else "apple").encode()
    with World(tmp_path / "world", request.param) as world:
        meter, _ = find_meter(request.param, "cuda" if request.param == "nvml" else "cpu")
        with meter.record(tmp_path / "made.log"):
            world.work(2, 60)
    return (tmp_path / "made.log").read_bytes()


def real_captures():
    folder = Path(os.environ["JOULEROUTE_DATA"], "powermetrics")
    with (folder / "expected.csv").open() as table:
        rows = list(csv.DictReader(table))
    assert len(rows) >= 12
    return [(folder / row["file"], row) for row in rows]


def check_cuts(read, content, cuts):
    """A cut log is refused, or gives the first samples unchanged and never a part of one."""
    whole = read(content)
    # A line of ours begins a sample if it has a first reading. NVML's mostly do not.
    starts = rb"\*\*\* Sampled|<\?xml|\n[\d.]+,\d"
    for cut in random.Random(len(content)).sample(range(len(content)), cuts):
        begun = len(re.findall(starts, content[:cut])) - content.startswith(b"{")
        with warnings.catch_warnings(record=True, action="always") as warned:
            try:
                part = read(content[:cut])
            except JouleRouteError as error:
                assert begun <= 1 and "capture.log" in str(error), cut
                continue
        assert part.energy.tolist() == whole.energy[: part.samples].tolist(), cut
        assert part.samples == begun or (part.samples == begun - 1 and warned), cut


def shuffle_sections(text, rng):
    def shuffled(block):
        head, *parts = re.split(r"(?m)^(?=\*\*\*\* )", block)
        rng.shuffle(parts)
        return head + "".join(parts)

    return "".join(map(shuffled, re.split(r"(?m)^(?=\*\*\* S)", text)))


@pytest.mark.real
@pytest.mark.filterwarnings("error")
def test_real_captures_read_to_their_expected_values():
    for path, expected in real_captures():
        if "GPU only" in expected["field"]:
            with pytest.raises(JouleRouteError, match="no total power"):
                read_log(path)
            continue
        log = read_log(path)
        assert (log.samples, log.field) == (int(expected["samples"]), expected["field"]), path
        assert log.seconds == pytest.approx(float(expected["total_elapsed_s"]), abs=1e-6), path
        assert log.joules == pytest.approx(float(expected["joules"]), abs=1e-5), path
        assert log.joules_between(*log.edges[[0, -1]]) == pytest.approx(log.joules), path


@pytest.mark.real
def test_real_captures_give_the_gpus_active_share_and_their_step():
    checked = 0
    for path, _ in real_captures():
        active = re.findall(r"\nGPU (?:HW )?active residency: *([\d.]+)%", path.read_text())
        if active:
            log = read_log(path)
            shares = np.array(active[: log.samples], float) / 100
            assert log.gpu_busy == pytest.approx(shares, abs=2e-4), path
            assert log.samples < 2 or log.step == pytest.approx(np.median(log.elapsed), rel=0.05)
            checked += 1
    assert checked == 4


@pytest.mark.real
def test_a_real_capture_falls_between_the_times_its_author_recorded():
    log = read_log(next(path for path, _ in real_captures() if "m4pro_macos26" in path.name))
    launched = 1_777_572_803.605  # 18:13:23.605 UTC, and finished 21.281 s later
    assert launched < log.edges[0] and log.edges[-1] < launched + 21.281
    assert log.doubt == pytest.approx(0.67, abs=0.01)


@pytest.mark.real
def test_real_captures_survive_cuts_crlf_and_reordering(read):
    for path, expected in real_captures():
        if "GPU only" in expected["field"]:
            continue
        content = path.read_bytes()
        energy = read(content).energy.tolist()
        check_cuts(read, content, cuts=25)
        assert read(content.replace(b"\n", b"\r\n")).energy.tolist() == energy
        assert read(shuffle_sections(content.decode(), random.Random(1))).energy.tolist() == energy


def test_a_log_cut_at_any_byte_keeps_whole_samples_only(read, made):
    check_cuts(read, made, cuts=250)
    check_cuts(read, made.replace(b"\n", b"\r\n"), cuts=50)


def test_crlf_changes_nothing(read, made):
    plain, crlf = read(made), read(made.replace(b"\n", b"\r\n"))
    assert (crlf.field, crlf.pressure) == (plain.field, plain.pressure)
    assert np.array_equal(crlf.energy, plain.energy) and np.array_equal(crlf.edges, plain.edges)


def test_a_corrupted_byte_is_read_or_refused_but_never_crashes(read, made):
    rng = random.Random(0)
    refused = 0
    for _ in range(150):
        content = bytearray(made)
        content[rng.randrange(len(content))] = rng.choice(b"\0\xff\n,-.9<x")
        try:
            with warnings.catch_warnings(action="ignore"):
                assert np.isfinite(read(bytes(content)).joules)
        except JouleRouteError:
            refused += 1
    assert refused


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_sections_does_not_matter(read, seed):
    rng, rows = random.Random(seed), samples(20, seed)
    plist = [plist_sample(rng.sample(entries := plist_entries(*r), len(entries))) for r in rows]
    for content in (shuffle_sections(text_log(rows), rng), "\0".join(plist)):
        assert read(content).energy == pytest.approx([s * w for _, s, w in rows], rel=1e-4)


def test_a_sample_cut_after_its_total_is_dropped_too(read):
    content = text_log(samples(3))
    with pytest.warns(UserWarning, match="capture.log.*cut off"):
        assert read(content[: content.rindex("**** Thermal")]).samples == 2


def test_summaries_and_totals_since_boot_are_left_out(read):
    rows = samples(5)
    joules = pytest.approx(sum(s * w for _, s, w in rows), rel=1e-4)
    summary = text_sample(rows[-1][0], 0.55, sections(9), kind="Summary")
    assert read(text_log(rows) + summary).joules == joules
    with pytest.warns(UserWarning, match="uptime"):
        assert read(text_log([(START, 86_400, 1.0), *rows])).joules == joules
    since_boot = plist_log([(START, 86_400, 1.0)]).replace("<true/>", "<false/>")
    assert read(since_boot + "\0" + plist_log(rows)).joules == joules


def test_an_intel_plist_gives_joules_directly(read):
    content = plist_log([(START, 2.0, 0.007)]).replace("combined_power", "package_joules")
    assert (read(content).joules, read(content).field) == (7.0, "processor.package_joules")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("\n\n", "is empty"),
        ("sentence,label\nfine,1\n", "is not a powermetrics, RAPL or NVML log"),
        (b"\x89PNG\xff\0", "is not a powermetrics"),
        ('{"format": 1}\n', "is not a powermetrics"),
        ("powermetrics must be invoked as the superuser\n", "without sudo"),
        (PREAMBLE, "no whole sample"),
        (text_log([(START, 0.1, 0), (START, 0.1, 0)]), "all zero"),
        (text_log(samples(3), chip="virtual"), "no total power"),
        (text_log(samples(3)).replace("Combined", "Comb", 1), "damaged: samples 1 and 2"),
        (plist_log([(START, 0.1, float("nan"))]), "damaged.*not a number"),
        (counter_log([(0, 5), (1, 5)]), "all zero"),
        (counter_log([(0, 5)]), "no whole sample"),
        (counter_log([(0, 5), (1, 4)]), "counter fell"),
        (counter_log([(0, 5), (9, 6), (1, 7)]), "runs backwards"),
        (counter_log([(0, 5), (1, "6,7")]), "columns"),
        (counter_log([(0, 5), (1, ""), (2, 7)], "rapl", format=3), "not a number"),
        (counter_log([(0, 5), (1, "")], format=3), "no whole sample"),
        (counter_log([(0, 5), (1, 6)], format=4), "format 4.*Upgrade"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_refusals_name_the_file_and_the_cause(read, content, cause):
    with pytest.raises(JouleRouteError, match=f"capture.log.*{cause}"):
        read(content)


def test_a_missing_log_or_a_folder_is_refused(tmp_path):
    with pytest.raises(JouleRouteError, match="is missing"):
        read_log(tmp_path / "absent")
    with pytest.raises(JouleRouteError, match="cannot be read"):
        read_log(tmp_path)


def test_edge_samples_count_pro_rata(read):
    log = read(counter_log([(0, 0), (1, 1000), (3, 9000), (4, 25_000)]))
    assert log.joules_between(START + 0.5, START + 3.25) == pytest.approx(0.5 + 8 + 4, rel=1e-5)
    assert log.joules_between(START + 1.5, START + 2) == pytest.approx(2, rel=1e-5)
    assert log.pressure_between(START, START + 4) is None


def test_a_wrap_adds_the_counters_range(read):
    rows = [(0, 8_000_000), (1, 1_000_000), (2, 2_000_000)]
    log = read(counter_log(rows, "rapl", "uJ", wraps_at=[10_000_000]))
    assert log.energy.tolist() == [3, 1]


RANGE = 65_712_999_613


def rapl_at_25_watts(microjoules):
    return counter_log(zip(np.arange(17) / 10, microjoules), "rapl", "uJ", wraps_at=[RANGE])


def test_a_reset_is_counted_from_zero_and_a_true_wrap_from_the_range(read):
    used = 2_500_000 * np.arange(17)
    with warnings.catch_warnings(action="error"):
        assert read(rapl_at_25_watts((used - 11_000_000) % RANGE)).joules == pytest.approx(40)
    for before in (30_000_000, RANGE // 2, RANGE - 1_000_000_000):
        with pytest.warns(UserWarning, match="was reset"):
            log = read(rapl_at_25_watts([*(before + used[:6]), *used[1:12]]))
        assert log.joules == log.joules_between(*log.edges[[0, -1]]) == pytest.approx(40)


@pytest.mark.parametrize(
    ("meter", "stamp", "reading"),
    [
        ("rapl", 2, 50_000),  # a leap
        ("rapl", 2, 9_000),  # a fall that is neither a wrap nor a reset
        ("rapl", 900, 1),  # a fall during a sleep, which could be either
        ("nvml", 2, 50_000),
    ],
)
def test_an_impossible_step_is_a_gap_and_never_energy(read, meter, stamp, reading):
    unit, scale = ("uJ", 10**6) if meter == "rapl" else ("mJ", 10**3)
    rows = [(0, 20_000), (1, 20_007), (stamp, reading), (stamp + 1, reading + 5)]
    with pytest.warns(UserWarning, match="left out 1 of the counter's steps"):
        log = read(counter_log([(t, j * scale) for t, j in rows], meter, unit, wraps_at=[RANGE]))
    assert log.joules == 12 and log.joules_between(START, START + 0.5) == pytest.approx(3.5)
    with pytest.raises(JouleRouteError, match="gap"):
        log.joules_between(START, START + 1.5)


def test_a_log_of_format_2_says_how_busy_the_gpu_was(read):
    more = {"format": 2, "columns": ["total energy", "utilisation, %"], "longest_silence": 2}
    log = read(counter_log([(0, "0,0"), (0.5, "900,20"), (2, "4000,100"), (5, "5000,0")], **more))
    assert log.joules_between(START, START + 2) == pytest.approx(4)
    assert log.busy_between(START, START + 2) == pytest.approx(0.8)
    assert log.gaps.tolist() == [False, False, True]


def test_a_log_of_format_3_gives_its_counter_and_its_power_trace():
    log = read_log(STORED / "v3" / "counters.log")
    assert (log.field, log.samples, log.joules) == ("total energy", 4, pytest.approx(400))
    assert (log.trace.samples, log.trace.joules) == (8, pytest.approx(500))
    assert log.over_trace(*log.edges[[0, -1]]) == pytest.approx(0.8)
    assert log.busy_between(*log.edges[[0, -1]]) == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("start", "end", "cause"),
    [
        (-0.1, 1, "does not cover"),
        (102.5, 103.1, "does not cover"),
        (1.2, 1.8, "reads zero"),
        (50, 52, "gap"),
        (0.5, 0.5, "no length"),
    ],
)
def test_windows_are_refused_by_cause(read, start, end, cause):
    log = read(counter_log([(0, 0), (1, 10), (2, 10), (102, 50), (103, 60)]))
    with pytest.raises(JouleRouteError, match=f"capture.log.*{cause}"):
        log.joules_between(START + start, START + end)


def test_cpu_power_stuck_at_zero_measures_nothing(read):
    with pytest.warns(UserWarning, match="stuck at 0"):
        log = read(text_log(samples(30), chip="cpu-stuck"))
    with pytest.raises(JouleRouteError, match="stuck at 0"):
        log.joules_between(START + 1, START + 2)


def test_pressure_is_the_worst_level_inside_the_window(read):
    levels = ["Nominal"] * 20 + ["Heavy"] * 5 + ["Moderate"] * 20
    ends = START + 0.107 * np.arange(1, 46)
    log = read("".join(text_sample(e, 0.107, sections(3, p)) for e, p in zip(ends, levels)))
    windows = [(0.5, 1.5), (1, 4), (3.5, 4.5)]
    found = [log.pressure_between(START + start, START + end) for start, end in windows]
    assert found == ["Nominal", "Heavy", "Moderate"]
    assert read(text_log(samples(30), pressure=None)).pressure_between(START + 1, START + 2) is None


@pytest.mark.parametrize("drift", [0, 3e-5, -3e-5])
@pytest.mark.parametrize("seed", range(3))
def test_whole_second_stamps_align_to_milliseconds(seed, drift):
    ends, elapsed, _ = np.array(samples(1500, seed)).T
    ends += drift * (ends - START)
    aligned, doubt = align(np.floor(ends), elapsed)
    assert np.abs(aligned - ends).max() < 0.01 and doubt < 0.01


@pytest.mark.parametrize("step", [0.68, -0.68])
def test_each_side_of_a_clock_step_is_aligned_and_the_step_is_doubt(step):
    ends, elapsed, _ = np.array(samples(1500)).T
    ends[1000:] += step
    aligned, doubt = align(np.floor(ends), elapsed)
    assert np.abs(np.delete(aligned - ends, range(1000, 1012))).max() < 0.02
    assert doubt == pytest.approx(0.68, abs=0.02)


def test_a_window_across_a_sleep_is_refused_and_others_are_not(read):
    rows = [(end + 600 * (n >= 100), s, 5.0) for n, (end, s, _) in enumerate(samples(200))]
    log = read(text_log(rows))
    assert log.joules_between(START + 615, START + 617) == pytest.approx(10, rel=1e-3)
    with pytest.raises(JouleRouteError, match="gap"):
        log.joules_between(START + 5, START + 615)
