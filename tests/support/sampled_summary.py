"""Made-up samples of lines, to add to a summary in the tests of the views."""

MS = 10**6
PATH = "/home/ada/sim/model.py"
SOURCE = """\
import time


class Solver:
    def step(self, a, b):
        c = a @ b
        time.sleep(0.1)
        return norm(c)


@njit
def norm(c):
    total = 0.0
    for x in c.flat:
        total += x * x
    return total
""".splitlines()


def line(number, function, ms, kernel=None, **changes):
    """Return an entry of `lines` for line `number` of `SOURCE`, with `ms` of CPU time."""
    row = {"name": kernel, "kind": "for", "space": "Serial", "self_ns": ms * MS}
    return {
        "file": PATH,
        "line": number,
        "function": function,
        "compiled": False,
        "self_ns": ms * MS,
        "total_ns": ms * MS,
        "waiting_ns": 0,
        "waiting_for_workers_ns": 0,
        "native": [],
        "source": SOURCE[number - 1] if 0 < number <= len(SOURCE) else None,
        "samples": ms // 4,
        "uncertain": ms < 40,
        "rows": [row] if kernel else [],
    } | changes


def function(name, first_line, ms, kernel=None, **changes):
    """Return an entry of `functions`, with `ms` of CPU time."""
    entry = line(first_line, name, ms, kernel, name=name, library=None, has_lines=True)
    for key in ("function", "native", "source"):
        del entry[key]
    return entry | changes


def with_samples(summary, lines=None, functions=None):
    """Return `summary` with 2 s of CPU samples: by default, those of the program in `SOURCE`."""
    dgemm = [{"name": "dgemm", "library": "OpenBLAS", "ns": 900 * MS}]
    if lines is None:
        lines = [
            line(6, "Solver.step", 1000, "slow", native=dgemm),
            line(15, "norm", 380, "quick", compiled=True),
            line(14, "norm", 20, "quick", compiled=True),
            line(7, "Solver.step", 0, waiting_ns=700 * MS),
            line(8, "Solver.step", 0, total_ns=400 * MS),
        ]
    if functions is None:
        functions = [
            function("Solver.step", 5, 1000, total_ns=1400 * MS),
            function("norm", 11, 400, compiled=True),
        ]
    parts = {"lines_ns": 1400, "compile_ns": 200, "import_ns": 400, "idle_ns": 0, "other_ns": 0}
    sampling = {key: ms * MS for key, ms in parts.items()}
    sampling |= {"samples": 500, "cpu_ns": 2000 * MS, "waiting_ns": 700 * MS}
    sampling["waiting_for_workers_ns"] = 0
    return summary | {
        "wall_ns": 3000 * MS,
        "lines": lines,
        "functions": functions,
        "sampling": sampling,
    }
