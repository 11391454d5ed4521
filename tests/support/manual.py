"""The docs as data: their code, their command lines, their links and their anchors."""

import functools
import re
import shlex

from markdown_it import MarkdownIt

from support.helpers import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").rglob("*.md"))]
EXAMPLES = sorted((REPOSITORY / "examples").rglob("*.py"))


@functools.cache
def tokens(page):
    top = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for parent in top for token in (parent, *(parent.children or ()))]


def blocks(page, *languages):
    """An indented block has the language ""."""
    found = (token for token in tokens(page) if token.type in ("fence", "code_block"))
    return [token.content for token in found if token.info in languages]


def spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))
    return [target for target in targets if target and not target.startswith("https:")]


def anchors(page):
    """As GitHub makes them from the headings."""
    found = tokens(page)
    titles = [found[at + 1].content for at, t in enumerate(found) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def is_synopsis(text):
    return bool(re.search(r"kprof \w+ .*\[|kprof \w+ [A-Z]+\.\.\.", text))


def kprof_arguments(line):
    """The words after each `kprof` that a line of shell runs."""
    line = re.sub(r"<\(.*?\)", "pipe", re.sub(r"(^|\s)#.*", "", line))
    for found in re.finditer(r"(?:^|[\s(])kprof +(?=[a-z-])", line):
        words = re.split(r"\)| [|>]| 2>| &&|;", line[found.end() :])[0]
        yield shlex.split(words)
