"""The table of a row's columns agrees with the `Row` type."""

from collections.abc import Sequence
from types import NoneType, UnionType
from typing import get_args, get_origin, get_type_hints

from kprof.analysis.columns import COLUMNS, Column, Unit
from kprof.analysis.schema import History, Row, Signature, SlowCall

TYPES_OF_UNITS = {
    Unit.TIME: {int},
    Unit.BYTES: {int},
    Unit.COUNT: {int},
    Unit.FRACTION: {float},
    Unit.RATE: {float},
    Unit.TEXT: {str, int},
    Unit.BOOLEAN: {bool},
    Unit.LIST: {list[int], list[Signature], list[SlowCall], History, Sequence[int]},
}


def test_the_table_has_the_keys_of_the_row_type_in_the_same_order():
    assert [column.key for column in COLUMNS] == list(Row.__annotations__)


def test_each_unit_suits_the_type_of_its_key():
    hints = get_type_hints(Row)
    for column in COLUMNS:
        hint = hints[column.key]
        types = set(get_args(hint)) if get_origin(hint) is UnionType else {hint}
        assert types - {NoneType} <= TYPES_OF_UNITS[column.unit], column.key


def test_diff_metrics_have_distinct_names_and_whole_number_values():
    compared = [column for column in COLUMNS if column.metric]
    names = [column.metric for column in compared] + ["peak"]
    assert len(set(names)) == len(names)
    assert {column.unit for column in compared} <= {Unit.TIME, Unit.BYTES, Unit.COUNT}


def test_a_heading_is_in_lower_case_unless_it_starts_with_an_abbreviation():
    titles = ["Cache misses", "CPU", "GB/s", "L1 misses", "p99"]
    headings = [Column("key", title, Unit.COUNT).heading for title in titles]
    assert headings == ["cache misses", *titles[1:]]
