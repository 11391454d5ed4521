"""Finding the file of a function whose file name cloudpickle has replaced."""

import pytest

from kprof.analysis.lines import pickled

SOURCES = {
    "old cell": ["def solve(x):", "    return x"],
    "new cell": ["def solve(x):", "    return [y for y in x]"],
    "script": [
        "f = lambda: 1",
        "@cache(",
        "    size=1)",
        "async def fetch():",
        "    g = lambda: 2",
    ],
    "other": ["f = lambda: 3"],
}


@pytest.mark.parametrize(
    ("function", "first_line", "path"),
    [
        ("solve", 1, "new cell"),
        ("solve.<locals>.<listcomp>", 2, "new cell"),
        ("fetch", 2, "script"),
        ("fetch.<locals>.<lambda>", 5, "script"),
        ("<lambda>", 1, None),  # two files have one there
        ("solve", 2, None),
        ("Grid.solve", 1, None),
        ("solve", 0, None),
        ("solve", 10**9, None),
    ],
)
def test_a_function_is_found_by_its_name_and_line(function, first_line, path):
    placeholder = pickled.file_of("<dynamic-code>", function, first_line)
    assert pickled.is_placeholder(placeholder)
    assert pickled.find_file(placeholder, SOURCES) == path


def test_other_files_keep_their_names():
    assert pickled.file_of("script.py", "solve", 1) == "script.py"
