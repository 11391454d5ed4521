"""What the pipeline workload imports in a new process."""


def test_a_host_graph_needs_no_device(python):
    code = """if True:
        import sys
        from kprof.workloads.pipeline import *
        Pipeline(loads(dumps(Graph([ExternalInput("x")], ["x"])))).close()
        print("numba.cuda" in sys.modules)
    """
    done = python("-c", code, env={"NUMBA_DISABLE_CUDA": "1"})
    assert (done.stdout, done.stderr) == ("False\n", "")
