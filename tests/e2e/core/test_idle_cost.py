"""What kprof costs a program that imports it but records nothing."""


def test_a_million_names_with_nothing_listening_take_no_memory(script, python):
    name = script("""
        import resource, kprof

        def annotate(names):
            for name in names:
                with kprof.region(f"region {name}"):
                    kprof.push_region(f"never popped {name}")

        annotate(range(1000))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        annotate(range(500_000))
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    """)
    # Start it through a shell: a process's peak memory starts at its parent's, and pytest's is
    # large.
    done = python("-c", f"import os, sys; os.system(sys.executable + ' {name}')")
    assert int(done.stdout) < 1000  # kilobytes


def test_importing_kprof_loads_nothing_heavy(python):
    done = python("-c", "import sys, kprof; kprof.EventSet; print(*sys.modules)")
    assert "kprof" in done.stdout.split()
    assert not {"numpy", "numba", "rich", "textual", "asyncio"} & set(done.stdout.split())
