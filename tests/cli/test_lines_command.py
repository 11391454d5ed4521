"""`kprof lines` and `kprof report --source`, on made-up samples."""

import pytest
from rich.cells import cell_len

import kprof
from kprof.cli import lines, report
from support import forged
from support.cli_helpers import record_solver
from support.forged_samples import typical
from support.helpers import assert_one_line_error
from support.sampled_summary import PATH, SOURCE, function, line, with_samples


@pytest.fixture
def sampled(clock, monkeypatch):
    """A function that gives trace "t" some samples, and the text of their file."""
    record_solver(clock)
    monkeypatch.setenv("COLUMNS", "80")

    def add(*samples, source=SOURCE):
        summary = with_samples(kprof.load("t").summary().to_dict(), *samples)
        for module in (lines, report):
            monkeypatch.setattr(module, "read_summary", lambda *_, **__: summary)
            monkeypatch.setattr(module, "read_sources", lambda _: {PATH: source} if source else {})

    return add


def test_the_hottest_functions_are_printed_whole(sampled, run_main):
    sampled()
    assert run_main("lines", "t").stdout.partition("\n\n")[2].splitlines() == [
        "Solver.step: model.py:5, self 1.00 s (50.0%), total 1.40 s, waited 700 ms",
        "   self   total  waiting  line",
        "                             5  def step(self, a, b):",
        "  50.0%   50.0%              6      c = a @ b",
        "                                      90% dgemm (OpenBLAS)",
        "                  700 ms     7      time.sleep(0.1)",
        "          20.0%              8      return norm(c)",
        "",
        "norm: model.py:11, compiled, self 400 ms (20.0%)",
        "   self   total  line",
        "                   11  @njit",
        "                   12  def norm(c):",
        "                   13      total = 0.0",
        "  ~1.0%   ~1.0%    14      for x in c.flat:",
        "  19.0%   19.0%    15          total += x * x",
        "                   16      return total",
    ]
    assert "(1 more function: " in run_main("lines", "t", "--top", "1").stdout


def test_a_long_function_is_cut_to_its_hot_lines_unless_it_is_named(sampled, run_main):
    source = ["def long():", *(f"    x{number} = 0" for number in range(2, 100))]
    sampled(
        [line(20, "long", 500), line(70, "long", 900)], [function("long", 1, 1400)], source=source
    )

    def shown(*target):
        text = run_main("lines", "t", *target).stdout
        return [number for number in range(100) if f" x{number} " in text]

    assert shown() == [*range(18, 23), *range(68, 73)]
    assert shown("long") == list(range(2, 100))


@pytest.mark.parametrize("target", ["model.py", "sim/model.py", "./model.py", PATH])
def test_a_file_is_named_by_the_end_of_its_path(sampled, run_main, target):
    sampled()
    text = run_main("lines", "t", target).stdout
    assert all(source_line in text for source_line in SOURCE) and "50.0%" in text


@pytest.mark.parametrize("target", ["step", "Solver.step", "model.Solver.step"])
def test_a_function_is_named_with_or_without_its_class(sampled, run_main, target):
    sampled()
    text = run_main("lines", "t", target).stdout
    assert "c = a @ b" in text and "def norm" not in text


@pytest.mark.parametrize(("target", "nearest"), [("tep", "Solver.step"), ("del.py", "model.py")])
def test_a_miss_suggests_the_nearest_names(sampled, run_main, target, nearest):
    sampled()
    assert_one_line_error(run_main("lines", "t", target), target, f"names are {nearest}")


def test_a_trace_without_samples_says_what_to_do(run_main):
    forged.File("old", 1, engine="c").end()
    assert_one_line_error(run_main("lines", "old"), "no samples", "record(lines=True)")
    assert "no samples" in run_main("report", "old", "--source").stdout


@pytest.mark.parametrize("source", [None, ["def f(\x00\t'''\x1b[2J" + "求" * 999] * 7])
def test_missing_or_awkward_source_still_gives_the_times(sampled, run_main, source):
    sampled(source=source)
    text = run_main("lines", "t").stdout
    assert "19.0%   19.0%    15" in text and ("does not have the source" in text) == (not source)
    assert max(map(cell_len, text.splitlines())) <= 80 and not {"\x1b", "\t", "\0"} & set(text)


def test_a_long_sampled_line_is_wrapped(sampled, run_main):
    text = "y = " + "+".join(f"x{number}" for number in range(30))
    sampled([line(1, "<module>", 500)], [function("<module>", 1, 500)], source=[text])
    assert "".join(text.split()) in "".join(run_main("lines", "t").stdout.split())


def test_a_modules_listing_has_no_lines_of_its_functions(sampled, run_main):
    source = ["def spin():", "    work()", "", "prepare()", "spin()"]
    sampled(
        [line(2, "spin", 900), line(4, "<module>", 500)],
        [function("spin", 1, 900), function("<module>", 1, 500)],
        source=source,
    )
    spin, module = run_main("lines", "t").stdout.split("<module>: ")
    assert "work()" in spin and "prepare()" in module and "work()" not in module


def test_cached_code_points_to_recompile(sampled, run_main):
    sampled([], [function("norm", 11, 900, compiled=True, has_lines=False)])
    for target in ([], ["norm"], ["model.py"]):
        text = run_main("lines", "t", *target).stdout
        assert "self 900 ms (45.0%)" in text and "--recompile" in text


def test_the_source_flag_appends_the_annotated_source(sampled, run_main):
    sampled()
    plain, annotated = run_main("report", "t").stdout, run_main("report", "t", "--source").stdout
    assert annotated.startswith(plain) and "def norm(c):" in annotated.removeprefix(plain)
    assert_one_line_error(run_main("report", "t", "--source", "--format", "csv"), "--source")


def test_a_trace_alone_gives_its_source_and_within_narrows_it(run_main):
    typical("t")
    whole, part = (run_main("lines", "t", *flags).stdout for flags in ([], ["--within", "solve"]))
    assert "40.0%   40.0%     3      b = a @ a" in whole and "100% dgemm (OpenBLAS)" in whole
    assert "KMeans().fit(data)" in whole and "--recompile" in whole
    assert 'Within "solve"' in part and "b = a @ a" in part and "KMeans" not in part


@pytest.mark.parametrize("lines_wanted", [True, False])
def test_the_python_engine_points_to_sample_if_lines_were_wanted(run_main, lines_wanted):
    file = forged.File("t", 1, engine="python", lines=lines_wanted)
    file.span(forged.label("solve"), 1000)
    file.end()
    notes = [text for text in run_main("report", "t").stdout.splitlines() if "--sample" in text]
    assert len(notes) == lines_wanted
    assert_one_line_error(run_main("lines", "t"), "Python engine", "--sample")
