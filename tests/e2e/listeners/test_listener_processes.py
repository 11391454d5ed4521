"""The built-in listeners in a new process: what they import, and a fork while one is in use."""


def test_importing_the_listeners_loads_no_large_package(python):
    code = "import kprof.listeners, kprof.testing, sys; print(*sys.modules)"
    assert not {"numpy", "numba", "rich", "pytest"} & set(python("-c", code).stdout.split())


def test_a_fork_while_a_thread_is_inside_a_listener_does_not_hang(script, python):
    program = """
        import os, signal, threading, warnings, kprof, kprof.listeners as kl
        warnings.simplefilter("ignore")
        inside, go = threading.Event(), threading.Event()
        def slow(event):
            if event.name != "child":
                inside.set()
                go.wait()
            return True
        recorder = kprof.register(kl.Recorder(matcher=slow)).listener
        threading.Thread(target=kprof.mark, args=["thread"]).start()
        inside.wait()
        if not os.fork():
            signal.alarm(20)
            kprof.mark("child")
            os._exit(len(recorder.events))
        go.set()
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert python(script(program)).stdout == "1\n"
