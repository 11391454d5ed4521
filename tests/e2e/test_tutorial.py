from pathlib import Path

import pytest

from support.helpers import REPOSITORY, Result, c_engine_only

EXAMPLES = REPOSITORY / "examples/tutorial"


def replace_line(text, number, new):
    lines = text.split("\n")
    old = lines[number - 1]
    lines[number - 1] = old.removesuffix(old.lstrip()) + new
    return "\n".join(lines)


@pytest.mark.slow
@c_engine_only
def test_pasting_the_tutorials_suggestions_gives_the_fast_program_with_the_same_answer(cli):
    def run(text, stars):
        Path("stars.py").write_text(text)
        done = cli("run", "--force", "stars.py", stars)
        assert done.returncode == 0
        findings = Result("stars.kprof")["findings"]
        return done.stdout, [finding for finding in findings if finding["suggestion"]]

    text = (EXAMPLES / "slow.py").read_text()
    answer, (finding,) = run(text, 1500)
    assert (finding["code"], finding["line"]) == ("python-loop", 10)
    new_import, decorator, _ = finding["suggestion"].split("\n")
    text = text.replace("import numpy", f"{new_import}\nimport numpy")
    text = text.replace("def energy", f"{decorator}\ndef energy")
    compiled = (EXAMPLES / "compiled.py").read_text().replace("20_000", "3000")
    assert text.split("\n")[1:] == compiled.split("\n")[1:]

    _, (finding,) = run(text, 12_000)
    assert finding["code"] == "slow-math"
    new_line, _, new_decorator, _ = finding["suggestion"].split("\n")
    text = replace_line(text, finding["line"], new_line).replace(decorator, new_decorator)

    assert text.split("\n")[1:] == (EXAMPLES / "fast.py").read_text().split("\n")[1:]
    assert run(text, 1500) == (answer, [])
