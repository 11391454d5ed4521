"""An annotation is invisible: every kind of callable, against every way of using one.

The rows are in support/callable_kinds.py, and the columns in support/callable_uses.py.
"""

import itertools
import sys
import warnings

import pytest

from support.callable_kinds import COMPILED, KINDS, WORK_MS, load
from support.callable_uses import SLOW_WAYS, WAYS, outcome
from support.helpers import MS, recorded

FAST_KINDS = [name for name, kind in KINDS.items() if not kind.slow]
SLOW_KINDS = [name for name, kind in KINDS.items() if kind.slow]
TRACEABLE_KINDS = [name for name in KINDS if name not in COMPILED]  # by torch and jax
COLUMNS = [
    *(pytest.param(way, FAST_KINDS, id=way) for way in WAYS),
    *(
        pytest.param(way, SLOW_KINDS, id=f"{way}, slow kinds", marks=pytest.mark.slow)
        for way in WAYS
    ),
    *(pytest.param(way, TRACEABLE_KINDS, id=way, marks=pytest.mark.slow) for way in SLOW_WAYS),
]
ROWS = [*FAST_KINDS, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_KINDS)]


@pytest.fixture(scope="module")
def import_kind(tmp_path_factory):
    """A function that imports a kind's module afresh, for one way of use."""
    folder, numbers = tmp_path_factory.mktemp("kinds"), itertools.count()

    def import_kind(name, way=None, *, annotated):
        # torch.compile remembers modules by their names.
        return load(name, folder, annotated, f"_{next(numbers)}" if way in SLOW_WAYS else "")

    yield import_kind
    for name in [name for name in sys.modules if name.startswith("kind_")]:
        del sys.modules[name]


@pytest.mark.parametrize(("way", "kinds"), COLUMNS)
def test_with_nothing_recording_it_behaves_as_the_bare_one_does(way, kinds, import_kind):
    use = (WAYS | SLOW_WAYS)[way]
    differences = {}
    for name in kinds:
        with warnings.catch_warnings(action="ignore"):
            bare = outcome(use, import_kind(name, way, annotated=False))
            annotated = outcome(use, import_kind(name, way, annotated=True))
        if way in SLOW_WAYS and isinstance(bare, type):
            continue  # the library refuses even the bare one
        if (bare == annotated) == (way in KINDS[name].limits):
            differences[name] = {"bare": bare, "annotated": annotated}
    assert not differences, "\n".join(f"{name}: {seen}" for name, seen in differences.items())


@pytest.mark.parametrize(
    "way", [*WAYS, *(pytest.param(way, marks=pytest.mark.slow) for way in SLOW_WAYS)]
)
def test_each_way_observes_something(way, import_kind):
    """Otherwise a mistake in it would raise the same error on both sides, and so pass."""
    name = "torch module" if way == "train with torch" else "function"
    (WAYS | SLOW_WAYS)[way](import_kind(name, way, annotated=False))


@pytest.mark.parametrize("name", ROWS)
def test_while_recording_it_times_the_work(name, import_kind, clock):
    module = import_kind(name, annotated=True)
    module.tick = lambda: clock.advance(WORK_MS)
    with recorded() as result:
        assert module.use(module.subject, 3) == 6
    row, kind = result.row("timed"), KINDS[name]
    assert (row["calls"], row["total_ns"]) == (kind.calls, kind.works * WORK_MS * MS)
    assert result.codes == []
