"""The pipeline in separate processes: under the CUDA simulator, as a demo, at exit and on fork."""

import re

import pytest

from support.helpers import REPOSITORY, Result

pytestmark = pytest.mark.slow
SIMULATOR = {"NUMBA_ENABLE_CUDASIM": "1", "NUMBA_OPT": "0", "OMP_WAIT_POLICY": "passive"}


def test_the_pipeline_tests_pass_under_the_simulator(python):
    names = ["pipeline_data", "pipeline_graphs", "pipeline_threads"]
    files = [REPOSITORY / "tests/workloads" / f"test_{name}.py" for name in names]
    options = ["-qk", "simulator", "-p", "no:cacheprovider"]
    done = python("-m", "pytest", *options, *files, env=SIMULATOR)
    assert done.returncode == 0, done.stdout
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= 48


@pytest.mark.parametrize(("space", "batches"), [("threads", 30), ("cuda", 4)])
def test_the_demo_leaves_a_complete_trace_of_its_stages(cli, space, batches):
    done = cli("demo", "pipeline", "--space", space, "-o", "t.kprof", env=SIMULATOR)
    assert done.returncode == 0 and done.stdout.startswith(f"{batches} batches"), done.stderr
    result = Result("t.kprof")
    assert result.codes == [] and result.row("brightness", "reduce")["calls"] == batches + 1
    for stage in ("read", "decode", "resize"):
        assert batches + 1 <= result.row(stage, "region")["calls"] <= batches + 3
    assert result.row("resample", "for")["space"] == space.title()
    assert [memory["live_bytes"] for memory in result["memory"]] == [0] * len(result["memory"])


def test_a_stage_that_is_stuck_in_a_read_does_not_keep_the_process_alive(python, script):
    source = """
        import os
        from kprof.workloads.pipeline import FileReader, Graph, Pipeline

        os.mkfifo("pipe")
        with open("list.txt", "w") as file:
            file.write("pipe 0")
        pipeline = Pipeline(Graph([FileReader("f", ".", "list.txt")], ["f"]))
        pipeline.prefetch()
        os.open("pipe", os.O_WRONLY)  # returns once the reader has it open, and writes nothing
        print("leaving")
    """
    done = python(script(source))
    assert (done.returncode, done.stdout, done.stderr) == (0, "leaving\n", "")


def test_a_forked_child_gets_an_error_and_can_close_the_pipeline(python, script):
    source = """
        import os, signal
        from kprof.workloads.pipeline import Graph, Pipeline, Uniform

        pipeline = Pipeline(Graph([Uniform("u")], ["u"]))
        next(pipeline)
        if not os.fork():
            signal.alarm(60)
            try:
                list(pipeline)
            except RuntimeError as error:
                pipeline.close()
                print(error, flush=True)
            os._exit(0)
        os.wait()
        print(len(next(pipeline)))
    """
    done = python(script(source))
    assert done.stdout == "a pipeline does not survive a fork; make one in this process\n1\n"
