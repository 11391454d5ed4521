import subprocess
from pathlib import Path

TESTS = Path(__file__).parent


def build_counter(folder, *flags):
    path = Path(folder, f"libcount{len(flags)}.so").absolute()
    source = TESTS / "counting_tool.c"
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", path], check=True)
    return str(path)


def counts_in(output):
    """Return what the counting tool printed, as {(kind, name): count}."""
    lines = (line.split(" ", 3) for line in output.splitlines() if line.startswith("count "))
    return {(kind, name): int(count) for _, count, kind, name in lines}
