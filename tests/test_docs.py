import re

import pytest
from helpers import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_in_the_docs_runs(code, script, python):
    done = python(script(code))
    complaints = [line for line in done.stderr.splitlines() if "on the Python engine" not in line]
    assert (done.returncode, complaints) == (0, [])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(
        r"\]\((?!https:)([\w./-]+)", re.sub(r"(?s)```.*?```", "", page.read_text())
    )
    assert [target for target in targets if not (page.parent / target).exists()] == []
