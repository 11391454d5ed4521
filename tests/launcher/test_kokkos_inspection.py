"""Finding out how a command uses Kokkos, from its files."""

import os
import shutil
from pathlib import Path

import pytest

from kprof.core import kokkos
from kprof.launcher.kokkos import inspect_command


def test_the_old_variable_is_only_for_programs_with_an_old_kokkos(script, tmp_path):
    (tmp_path / "old").write_bytes(b"\x7fELF KOKKOS_PROFILE_LIBRARY")
    (tmp_path / "new").write_bytes(b"\x7fELF KOKKOS_PROFILE_LIBRARY KOKKOS_TOOLS_LIBS")
    os.chmod("old", 0o755)
    script("#!/bin/sh\ncd .; ./job.sh\nsrun ./old --fast", "job.sh")
    os.mkfifo("pipe")

    def is_old(*command):
        return inspect_command(command).is_old

    assert is_old("mpirun", "old") and is_old("sh", "job.sh") and is_old("sh", "-c", "./old >x")
    assert not is_old("./new", "./pipe", "./missing")


def test_neither_data_files_nor_debugging_data_are_searched(script, tmp_path):
    (tmp_path / "core").write_bytes(b"\x7fELF KOKKOS_PROFILE_LIBRARY")
    assert not inspect_command(["python", script("open('./core')")]).is_old
    program = Path(shutil.which("true")).read_bytes()
    (tmp_path / "after").write_bytes(program + b"KOKKOS_PROFILE_LIBRARY")
    (tmp_path / "within").write_bytes(program.replace(b"/lib", b"KOKKOS_PROFILE_LIBRARY", 1))
    (tmp_path / "truncated").write_bytes(program[:70] + b"KOKKOS_PROFILE_LIBRARY")
    assert [inspect_command([name]).is_old for name in ("after", "within", "truncated")] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("line", "is_old", "conflicts"),
    [
        ("export KOKKOS_PROFILE_LIBRARY=a.so", False, True),
        ("setenv KOKKOS_PROFILE_LIBRARY a.so", False, True),
        ("os.environ['KOKKOS_PROFILE_LIBRARY'] = a", False, True),
        ("os.environ.setdefault('KOKKOS_PROFILE_LIBRARY', a)", False, True),
        ("run(app, env={'KOKKOS_PROFILE_LIBRARY': a})", False, True),
        ("  # export KOKKOS_PROFILE_LIBRARY=a.so", False, False),
        ("echo $KOKKOS_PROFILE_LIBRARY: ${KOKKOS_PROFILE_LIBRARY:-none}", False, False),
        ("print(os.getenv('KOKKOS_PROFILE_LIBRARY'))", False, False),
        ("export KOKKOS_TOOLS_LIBS=a.so", False, False),
        ("export KOKKOS_TOOLS_LIBS=a.so", True, True),
        ("app --kokkos-tools-library a.so", True, True),
    ],
)
def test_a_programs_own_choice_of_tool_is_noticed(script, monkeypatch, line, is_old, conflicts):
    if is_old:
        monkeypatch.setenv(kokkos.OLD_TOOLS_VARIABLE, "")
    assert bool(inspect_command(["sh", script(line, "job.sh")]).conflict) is conflicts
