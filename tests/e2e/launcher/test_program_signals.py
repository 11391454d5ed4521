"""Signals under `kprof run`: the program receives each one exactly once."""

import os
import signal
import subprocess
import sys
import time

from support.helpers import Result


def start_kprof_run(*args, **options):
    """Start `kprof run` as a shell would, and wait for the program's first line."""
    process = subprocess.Popen(
        [sys.executable, "-m", "kprof", "run", "-o", "t", *args],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        **options,
    )
    assert process.stdout.readline() == "ready\n"
    return process


def test_ctrl_c_interrupts_once_and_the_report_follows_the_clean_up(script):
    process = start_kprof_run(
        script("""
            import sys, time, kprof
            try:
                with kprof.region("waiting"):
                    print("ready", flush=True)
                    time.sleep(200)
            finally:
                print("cleaning", flush=True)
                sys.stdin.readline()
                print("cleaned", file=sys.stderr)
        """),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    os.killpg(process.pid, signal.SIGINT)
    assert process.stdout.readline() == "cleaning\n"
    _, errors = process.communicate("\n")
    assert errors.count("KeyboardInterrupt") == 1
    assert errors.index("cleaned") < errors.index("Where the time went")
    assert process.returncode == -signal.SIGINT
    assert (Result("t").calls, Result("t")["complete"]) == ({"waiting": 1}, True)


def test_sigterm_is_forwarded(script):
    process = start_kprof_run(
        script("""
            import signal, sys, time
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
            print("ready", flush=True)
            time.sleep(200)
        """)
    )
    process.terminate()
    _, errors = process.communicate()
    assert process.returncode == 42
    assert "exit status 42" in errors


def test_an_ignored_signal_stays_ignored(script, cli):
    name = script("import signal; print(signal.getsignal(signal.SIGHUP).name)")
    done = cli("run", name, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    assert done.stdout == "SIG_IGN\n"


def test_a_signal_to_the_whole_group_arrives_once(script):
    process = start_kprof_run(
        script("""
            import signal, sys
            wanted = {signal.SIGTERM, signal.SIGUSR1}
            signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
            print("ready", flush=True)
            while True:
                name = signal.sigwait(wanted).name
                print(name, flush=True)
                if name == "SIGUSR1":
                    sys.exit(len(signal.sigpending()))
        """)
    )
    # Stop kprof until the program has taken the signal, or a second copy could merge with it.
    process.send_signal(signal.SIGSTOP)
    os.killpg(process.pid, signal.SIGTERM)
    assert process.stdout.readline() == "SIGTERM\n"
    process.send_signal(signal.SIGCONT)
    time.sleep(0.5)  # long enough for kprof to forward a second copy, if it were to
    process.send_signal(signal.SIGUSR1)
    assert (process.communicate()[0], process.returncode) == ("SIGUSR1\n", 0)
