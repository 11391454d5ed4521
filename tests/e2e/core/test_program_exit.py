"""What happens to listeners and open regions when the program exits."""

import kprof
from support.helpers import Result


def test_delivery_stops_at_exit_but_recording_continues(script, python):
    name = script("""
        import atexit
        atexit.register(lambda: kprof.mark("late"))
        import kprof

        class Tool:
            def profile_event(self, event): print(event.name)
            def finalize(self): print("finalized")

        kprof.register(Tool())
        kprof.mark("early")
    """)
    done = python(name, env={"KPROF_OUTPUT": "t"})
    assert (done.stdout, done.stderr) == ("early\nfinalized\n", "")
    assert [event.name for event in kprof.load("t").events()] == ["early", "late"]


def test_a_push_that_is_never_popped_is_reported_as_unbalanced(script, cli):
    name = script("import kprof\nkprof.push_region('io')\nraise SystemExit(5)")
    done = cli("run", "-o", "t", name)
    result = Result("t")
    row = result.row("io")
    assert (done.returncode, row["calls"], row["unfinished"], row["line"]) == (5, 0, 1, 2)
    assert (result["complete"], result.codes) == (True, ["unbalanced"])
    assert "script.py:2" in done.stderr
