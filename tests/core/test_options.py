"""The table of recording options, and the conversions that loop over it."""

import argparse
import inspect
import json
import re
from typing import NamedTuple

import pytest

import kprof
from kprof.core import options as table
from kprof.core.options import CLI, MAGIC, OPTIONS, RECORD, RecordingOptions, parse_size
from support.helpers import REPOSITORY

ALL_FLAGS = "--no-auto --memory --sample --start-paused --fence --max-size 1M --local-dir /disk"
ALL_FLAGS += " --no-lines --rate 997 --recompile --only a* --only b --exclude c"
ALL_CHANGED = RecordingOptions(
    auto=False,
    memory=True,
    sample=True,
    start_paused=True,
    fence=True,
    max_size=1 << 20,
    local_dir="/disk",
    rate=997,
    recompile=True,
    only=("a*", "b"),
    exclude=("c",),
)


def from_command_line(flags):
    parser = argparse.ArgumentParser(exit_on_error=False)
    table.add_flags(parser, CLI, argparse.ArgumentTypeError)
    return table.from_flags(parser.parse_args(flags.split()), CLI)


def test_each_option_is_a_field_with_the_same_default():
    fields = dict(RecordingOptions._field_defaults)
    for name in ("folder", "claim", "token", "stage", "attached"):
        del fields[name]
    assert fields == {option.name: option.default for option in OPTIONS}


def test_record_has_a_keyword_for_each_option_that_it_offers():
    parameters = inspect.signature(kprof.record).parameters.values()
    keywords = {p.name: p.default for p in parameters if p.name not in ("path", "force", "client")}
    assert keywords == {option.name: option.default for option in table.offered_by(RECORD)}


def test_record_offers_each_option_that_the_magic_passes_to_it():
    assert set(table.offered_by(MAGIC)) <= set(table.offered_by(RECORD))


def test_each_flag_and_variable_is_documented():
    text = "".join(path.read_text() for path in (REPOSITORY / "docs/reference").glob("*.md"))
    names = [name for option in OPTIONS for name in (option.flag, option.variable)]
    assert [name for name in names if name not in text] == []


def test_the_c_library_reads_its_options_from_the_tables_variables():
    text = "".join(path.read_text() for path in (REPOSITORY / "kprof/_native/lib").rglob("*.c"))
    read_in_c = set(re.findall(r'\("(KPROF_\w+)"\)', text)) - {"KPROF_OUTPUT", "KPROF_CLOCK"}
    expected = ("start_paused", "fence", "max_size", "lines", "rate", "only", "exclude")
    expected += ("totals_only",)
    assert read_in_c == {option.variable for option in OPTIONS if option.name in expected}


@pytest.mark.parametrize(
    ("flags", "options"), [("", RecordingOptions(lines=True)), (ALL_FLAGS, ALL_CHANGED)]
)
def test_flags_reach_the_program_through_the_environment(flags, options):
    assert from_command_line(flags) == options
    assert table.from_environment(table.to_environment(options)) == options


def test_without_flags_the_launcher_overrides_only_some_of_the_users_variables():
    assert table.to_environment(RecordingOptions()) == {
        "KPROF_AUTO": "1",
        "KPROF_LINES": "0",
        "KPROF_START_PAUSED": "0",
        "KPROF_FENCE": "0",
        "KPROF_MAX_SIZE": "4294967296",
    }


@pytest.mark.parametrize("text", ["", "yes", "false", "2"])
def test_a_switch_keeps_its_default_unless_its_variable_is_0_or_1(text):
    environment = {option.variable: text for option in OPTIONS if option.is_switch}
    assert table.from_environment(environment) == RecordingOptions()


def test_a_bad_value_of_a_flag_keeps_the_parsers_message():
    with pytest.raises(argparse.ArgumentError, match=r"--max-size: 'big' is not a size"):
        from_command_line("--max-size big")


@pytest.mark.parametrize(("text", "forced"), [("1", True), ("0", False), ("", False)])
def test_fences_are_forced_by_the_variable(text, forced, monkeypatch):
    monkeypatch.setenv("KPROF_FENCE", text)
    assert table.fences_are_forced() is forced


def test_a_new_option_needs_only_an_entry_and_a_field(monkeypatch):
    tags = table.Option(
        name="tags",
        flag="--tags",
        variable="KPROF_TAGS",
        default=(),
        help="label the run",
        front_ends=(CLI, RECORD),
        inherited_by=(table.CHILD_PROCESSES, table.DASK_WORKERS),
        parse=lambda names: tuple(names.split(",") if isinstance(names, str) else names),
        to_text=",".join,
    )
    fields = [*RecordingOptions.__annotations__.items(), ("tags", tuple)]
    extended = NamedTuple("RecordingOptions", fields)
    extended.__new__.__defaults__ = (*RecordingOptions(), ())
    monkeypatch.setattr(table, "OPTIONS", (*OPTIONS, tags))
    monkeypatch.setattr(table, "RecordingOptions", extended)

    options = from_command_line("--no-lines --tags a,b")
    assert options == extended(tags=("a", "b"))
    assert table.from_environment(table.to_environment(options)) == options
    assert table.from_keywords({"tags": ["a", "b"]}) == options
    recording = kprof.Recording(None, True, False, table.DEFAULT_MAX_SIZE, tags=["a", "b"])
    assert recording._requested.tags == ("a", "b")

    positional, named = json.loads(json.dumps(table.encode_for_child(options)))
    assert (len(positional), named["tags"]) == (8, ["a", "b"])
    assert table.decode_for_child(positional, named) == options
    assert table.decode_for_child(positional, {}) == extended()

    settings = table.inherited_values(options, table.DASK_WORKERS)
    assert table.with_inherited_values(extended(), settings, table.DASK_WORKERS) == options


@pytest.mark.parametrize(
    ("text", "count"),
    [("64k", 65536), ("1.5GiB", 3 << 29), ("2 MB", 2_000_000), ("20000", 20000), (20000, 20000)],
)
def test_sizes_are_parsed_to_bytes(text, count):
    assert parse_size(text) == count


def test_the_default_limit_is_4_gib():
    assert kprof.record.__kwdefaults__["max_size"] == 4 * 2**30
