import argparse
import ast
import re

import pytest

from kprof.cli import _COMMANDS, _parser
from support import manual
from support.helpers import REPOSITORY
from support.manual import PAGES

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
CODE = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(manual.blocks(page, "python"))
]


@pytest.fixture(scope="module")
def commands():
    (action,) = (a for a in _parser(_COMMANDS)._actions if a.dest == "command")
    return action.choices


def flags(parser):
    return {flag for action in parser._actions for flag in action.option_strings}


def check_whole(commands, lines):
    for line in lines:
        for name, *words in manual.kprof_arguments(line):
            if name not in ("--help", "--version") and "--help" not in words:
                commands[name].parse_args(words)


@pytest.mark.parametrize("code", CODE)
def test_an_example_in_the_docs_runs(code, script, python):
    if "\ndef test_" in code:
        done = python("-m", "pytest", "-qp", "no:cacheprovider", script(code, "test_it.py"))
    else:
        done = python(script(code))
    notices = "on the Python engine|sampling with pyinstrument"
    complaints = [line for line in done.stderr.splitlines() if not re.search(notices, line)]
    assert (done.returncode, complaints) == (0, []), done.stdout


@each_page
def test_a_command_line_parses(page, commands):
    shell = [block for block in manual.blocks(page, "sh", "") if not manual.is_synopsis(block)]
    lines = "\n".join(shell).replace("\\\n", " ").splitlines()
    check_whole(commands, lines)
    check_whole(commands, re.findall(r"(?m)^\$ (.*)", "\n".join(manual.blocks(page, "text"))))


def test_a_command_line_in_an_example_parses(commands):
    for path in manual.EXAMPLES:
        lines = (ast.get_docstring(ast.parse(path.read_text())) or "").splitlines()
        check_whole(commands, [x for x in lines if re.match(r"\s*(\w+=\S+ )?kprof \S+ .*\.py", x)])


@each_page
def test_a_synopsis_or_a_mention_has_only_flags_that_its_command_has(page, commands):
    synopses = filter(manual.is_synopsis, manual.blocks(page, "sh", ""))
    for text in (*synopses, *manual.spans(page)):
        if found := re.match(r"(?s)(?:\w+=\S+ )*kprof ([a-z]+)(.*)", text):
            own = re.split(r" -- |\.py ", found[2])[0]  # the rest is the program's
            assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", own)) <= flags(commands[found[1]])


@pytest.mark.parametrize("name", _COMMANDS)
def test_a_command_explains_each_argument_and_the_docs_have_each_flag(name, commands):
    actions = [a for a in commands[name]._actions if a.help != argparse.SUPPRESS]
    assert [action.dest for action in actions if not action.help] == []
    words = {word for page in PAGES for word in re.findall(r"-[\w-]+", page.read_text())}
    spellings = [a.option_strings for a in actions if a.option_strings and a.dest != "help"]
    assert [each for each in spellings if words.isdisjoint(each)] == []


@each_page
def test_links_lead_somewhere(page):
    for link in manual.links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in manual.anchors(target), link


@each_page
def test_a_file_that_is_named_exists(page):
    pattern = r"(?<![\w/.])(?:examples|tests|benchmarks|docs|kprof)/[\w/-]+\.\w+"
    paths = re.findall(pattern, page.read_text())
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_the_readme_leads_to_every_page():
    linked = {REPOSITORY / link.partition("#")[0] for link in manual.links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page not in linked] == []
