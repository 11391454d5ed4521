"""The docs as data: their code, their command lines, their links and their anchors."""

import functools
import itertools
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
    """Return a page's code blocks in these languages. An indented block's language is empty."""
    code = (token for token in tokens(page) if token.type in ("fence", "code_block"))
    return [token.content for token in code if token.info in languages]


def spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))
    return [target for target in targets if target and not target.startswith("https:")]


def anchors(page):
    """Return the anchors that GitHub makes from a page's headings."""
    pairs = itertools.pairwise(tokens(page))
    titles = [following.content for token, following in pairs if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def is_synopsis(text):
    return bool(re.search(r"kprof \w+ .*\[|kprof \w+ [A-Z]+\.\.\.", text))


def kprof_arguments(line):
    """Yield the arguments of each `kprof` command in a line of shell."""
    line = re.sub(r"<\(.*?\)", "pipe", re.sub(r"(^|\s)#.*", "", line))
    for match in re.finditer(r"(?:^|[\s(])kprof +(?=[a-z-])", line):
        words = re.split(r"\)| [|>]| 2>| &&|;", line[match.end() :])[0]
        yield shlex.split(words)
