"""`--help`, and the flags that are generated from tables."""

import pytest

from kprof.analysis.diff.metrics import metric_phrases
from kprof.cli import _COMMANDS
from kprof.core import options


def test_every_command_is_listed_with_a_summary_that_fits_one_line(run_main):
    listing = run_main("--help").stdout.partition("  COMMAND\n")[2].partition("\n\n")[0]
    lines = [line.split() for line in listing.splitlines()]
    assert [name for name, *_ in lines] == list(_COMMANDS)
    assert all(summary for _, *summary in lines)


@pytest.mark.parametrize("command", ["run", "demo", "scale"])
def test_a_new_recording_option_gets_a_flag(command, run_main, monkeypatch):
    option = options.Option("new", "--new", "KPROF_NEW", False, "new help", (options.CLI,))
    monkeypatch.setattr(options, "OPTIONS", (*options.OPTIONS, option))
    assert "--new new help" in " ".join(run_main(command, "--help").stdout.split())


def test_the_help_of_diff_lists_every_metric(run_main):
    text = " ".join(run_main("diff", "--help").stdout.split())
    listed = text.partition("what to compare:")[2].partition("; the default")[0]
    assert [name for name in metric_phrases() if f" {name}" not in listed] == []
