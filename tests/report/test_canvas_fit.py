"""Shortening text to fit a column."""

import pytest

from kprof.analysis.schema import finding
from kprof.report.canvas import Canvas
from kprof.report.text.findings import draw_finding


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("quantecon.markov.core.sample", "quan…kov.core.sample"),
        ("quantecon.core.generate_the_paths", "q…generate_the_paths"),
        ("quantecon.gini_index: loop at line 80", "gini_inde…at line 80"),
    ],
)
def test_a_long_name_loses_its_package_first(name, shown):
    assert Canvas().fit(name, 20) == shown


def test_suggested_code_stays_whole_so_that_it_can_be_copied():
    code = "pressure[i] = " + " * ".join(["density_ratio"] * 7)
    canvas = Canvas(80)
    draw_finding(finding("slow-math", "warning", "tait", "Multiply.", suggestion=code), canvas)
    [(shown, _)] = canvas.lines[-1]
    assert shown.strip() == code
