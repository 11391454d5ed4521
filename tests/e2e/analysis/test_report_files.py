"""Reports whose tests need other processes: workers, repeats, a terminal or a full disk."""

import os
import pty
import subprocess
from pathlib import Path

import kprof
from support.helpers import assert_one_line_error, recorded
from support.pages import (
    page_data,
)


def test_processes_have_a_group_each_and_their_memory_ends_with_them(cli, script):
    source = """
        import multiprocessing, time, kprof
        from kprof.core import detailed_events
        def hold(name, size):
            with kprof.region(name):
                block = kprof.events.AllocDescriptor("Host", name, size, size)
                detailed_events.emit_allocation(block)
                time.sleep(0.02)
        hold("main", 1000)
        worker = multiprocessing.get_context("fork").Process(target=hold, args=("worker", 50))
        worker.start(); worker.join(); time.sleep(0.1)
    """
    cli("run", "--no-auto", "-o", "t", script(source))
    data = page_data()
    assert [track["group"].split()[0] for track in data["timeline"]["tracks"]] == [
        "process",
        "worker",
    ]
    levels = data["memory"][0]["levels"]
    assert (levels[0], max(levels), levels[-2]) == (0, 1050, 1000)


def test_repeats_show_their_spread(cli, script):
    cli("run", "--no-auto", "--repeat", 2, "-o", "t", script("import kprof\nkprof.fence('f')"))
    data = page_data()
    assert [name for name, _ in data["repeats"]] == ["(wall)", "f"]
    assert "of 2" in data["notes"]["heading"]
    assert "Over the repeats" in kprof.load("t").summary()._repr_html_()


def test_the_page_is_not_written_to_a_terminal(cli):
    with kprof.record("t", auto=False):
        kprof.mark("m")
    controller, terminal = pty.openpty()
    streams = {"capture_output": False, "stdout": terminal, "stderr": subprocess.PIPE}
    assert_one_line_error(cli("report", "t", "--format", "html", **streams), "-o report.html")
    os.close(controller)
    os.close(terminal)


def test_a_full_disk_leaves_each_old_report(python, clock):
    with recorded("t"), kprof.region("solve"):
        clock.advance(1000)
    names = ["r.csv", "r.html", "r.json", "r.txt"]
    for name in names:
        Path(name).write_text("old")
    code = f"""if True:
        import resource, kprof
        from kprof.cli import main
        resource.setrlimit(resource.RLIMIT_FSIZE, (9, 9))
        print([main(["report", "t", "-o", name]) for name in {names}])
        try:
            kprof.load("t").write_html("r.html")
        except OSError as error:
            print(error.strerror)
    """
    done = python("-B", "-c", code)
    assert done.stdout == "[2, 2, 2, 2]\nFile too large\n"
    assert all(f"cannot write {name}: File too large" in done.stderr for name in names)
    assert [Path(name).read_text() for name in names] == ["old"] * 4
    assert sorted(os.listdir()) == [*names, "t"]
