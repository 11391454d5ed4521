import subprocess
from pathlib import Path


def build_counter(folder, *flags):
    path = Path(folder, f"libcount{len(flags)}.so").absolute()
    source = Path(__file__).with_name("counting_tool.c")
    subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", path], check=True)
    return str(path)


def counts_in(output):
    """Return what the counting tool printed, as {(kind, name): count}."""
    lines = (line.split(" ", 3) for line in output.splitlines() if line.startswith("count "))
    return {(kind, name): int(count) for _, count, kind, name in lines}
