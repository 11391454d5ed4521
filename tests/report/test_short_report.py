"""The default text report: it fits one screen, hides no warning, and keeps names whole."""

import re

import pytest
from rich.cells import cell_len

import kprof
from kprof.analysis.schema import finding, finding_order
from kprof.report.canvas import Canvas
from kprof.report.text.short_report import MAX_LINES
from kprof.report.text.summary import draw_report
from support.helpers import REPOSITORY, recorded
from support.sampled_summary import MS, PATH, with_samples

ADVICE = "This line is slow, for a reason that takes three lines of a terminal to explain. " * 3


def report(summary, width=80, **options):
    return draw_report(summary, Canvas(width), title="app", **options).plain()


def run_kernels(clock, ms_by_name, regions=()):
    with recorded() as result:
        for name in regions:
            kprof.push_region(name)
        for name, ms in ms_by_name.items():
            with kprof.kernel(name):
                clock.advance(ms)
        for _ in regions:
            kprof.pop_region()
    return result.data


def advice(number, line=1):
    place = {"file": PATH, "line": line, "saving_ns": (1000 - number) * MS}
    return finding(f"advice-{number}", "info", "k", ADVICE, **place, suggestion=f"fix_{number}()")


@pytest.fixture
def crowded(clock):
    """A summary with 200 kernels, sampled lines and 15 findings. Line 6 is the hottest."""
    summary = with_samples(run_kernels(clock, {f"k{n:03}": 1 + n for n in range(200)}))
    return summary | {"findings": [advice(n, 6 if n == 9 else 1) for n in range(15)]}


@pytest.mark.parametrize("width", [60, 80, 120, 200])
def test_a_crowded_run_fits_one_screen_and_ends_with_the_answer(crowded, width):
    lines = report(crowded, width).splitlines()
    assert MAX_LINES - 5 <= len(lines) <= MAX_LINES and max(map(cell_len, lines)) <= width
    text = "\n".join(lines)
    assert text.count("k199") == text.count("--full") == 1
    # The hottest line, the largest saving, and the finding about that line, in this order.
    assert re.search(r"(?s)model.py:6 +c = a @ b.*fix_0\(\).*fix_9\(\)", text)


def test_what_is_left_out_is_counted_and_the_full_report_has_it(crowded):
    short, full = report(crowded), report(crowded, full=True)
    kernels, (more_kernels,) = re.findall(r"(?m)^k\d+", short), re.findall(r"\((\d+) more\)", short)
    codes, (more_codes,) = re.findall(r"(?m)^advice-", short), re.findall(r"\((\d+) more: ", short)
    assert (len(kernels) + int(more_kernels), len(codes) + int(more_codes)) == (200, 15)
    assert '\nadvice-2: "k" at model.py:1 (could save up to 998 ms)\n' in short
    assert len(set(re.findall(r"(?m)^k\d+", full))) == 200 and full.count("fix_") == 15
    assert " more" not in full


def test_every_kind_of_warning_is_shown_in_full_even_past_the_budget(crowded):
    warnings = [finding(f"lost-{n}", "error", "", f"{ADVICE}End {n}.") for n in range(12)]
    crowded["findings"] = sorted(crowded["findings"] + warnings, key=finding_order)
    text = " ".join(report(crowded).split())
    assert all(f"End {n}." in text for n in range(12)) and "fix_0()" in text


def test_a_kernel_below_the_trees_cut_is_still_named(clock):
    summary = run_kernels(clock, {"deep": 90}, regions=[f"level {n}" for n in range(15)])
    assert re.search(r"Also within that time.*\ndeep .* 90.0 ms", report(summary))


def test_a_kernel_that_is_spread_over_many_regions_is_added_up(clock):
    with recorded() as result:
        for number in range(50):
            with kprof.region(f"step {number}"), kprof.kernel("shared"):
                clock.advance(2)
    assert re.search(r"Also within that time.*\nshared .* 50 +100 ms", report(result.data))


def test_notes_under_some_of_a_kernels_calls_say_that_they_are_of_all(clock):
    with recorded() as result:
        for region, calls_ms in (("often", [2] * 40), ("once", [50])):
            with kprof.region(region):
                for ms in calls_ms:
                    with kprof.kernel("shared"):
                        clock.advance(ms)
    notes = r"shared .* 40 .*\n +over all 41 of its calls in the tree:\n +median .* slowest 50.0 ms"
    assert re.search(notes, report(result.data))


def test_a_finding_gives_its_line_unless_its_message_has_that_very_line(crowded):
    for mentioned, count in (("model.py:3", 1), ("model.py:31", 2), ("old_model.py:3", 2)):
        found = finding("slow", "info", "k", f"See {mentioned}.", file=PATH, line=3)
        assert report(crowded | {"findings": [found]}).count("model.py:3") == count


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("width", "length"), [(60, 25), (80, 45), (120, 85), (200, 165)])
def test_a_name_is_whole_if_the_width_allows(clock, width, length, full):
    name = ("package.module.Class." * 10)[: length - 4] + "step"
    text = report(run_kernels(clock, {name: 5}), width, full=full)
    assert f"\n{name} " in text and "…" not in text


def test_a_cpp_name_is_shortened_only_if_it_does_not_fit(clock):
    name = "physics::detail::Advect<Kokkos::View<double**, Kokkos::LayoutRight>, 3>"
    summary = run_kernels(clock, {name: 5})
    summary["rows"][0] |= {"file": None, "line": None}
    assert f"\n{name} " in report(summary, 140)
    assert "\nAdvect " in report(summary, 80)


def test_a_terminal_of_200_columns_is_used_for_names_but_not_for_prose(clock, run_main):
    name = "x" * 150
    with recorded("t"):
        kprof.push_region(name)
        clock.advance(5)
    table, _, findings = run_main("report", "t", env={"COLUMNS": "200"}).stdout.partition(
        "Findings"
    )
    assert f"\n{name} " in table and max(map(len, findings.splitlines())) <= 120


@pytest.mark.parametrize("trace", ["a434a32/details", "a434a32/lines", "aa34176/folded"])
def test_stored_traces_fit_one_screen(trace):
    summary = kprof.load(REPOSITORY / "tests/stored" / trace).summary()
    assert len(str(summary).splitlines()) <= MAX_LINES
    assert str(summary).endswith("`print(summary.text(full=True))`.")
