"""The summary's `samples` and the pyinstrument session, from forged samples of the line sampler."""

from pathlib import Path

from pyinstrument.session import Session

import kprof
from kprof.report.finish import finish_trace
from kprof.tracefile import layout as fmt
from support.forged import MS
from support.forged_samples import SampledFile, importing, library, own, typical
from support.helpers import Result

MAIN = fmt.SAMPLE_MAIN_THREAD
MODULE = own("<module>", 1)


def self_ms(summary):
    """Return the self time in milliseconds, by group and then by function."""
    return {
        group["region"] or group["kind"]: {
            each["name"]: each["self_ns"] / MS for each in group["functions"] if each["self_ns"]
        }
        for group in summary["samples"]
    }


def forge_run():
    file = SampledFile("t", sample=True, token="abc", command=["python", "app.py"])
    file.sample([MODULE, importing()], count=2, flags=MAIN)
    file.sample([own("helper", 3)], count=3)
    with file.region("load"):
        parse = [MODULE, own("main.<locals>.parse", 2)]
        file.sample(parse, count=5, flags=MAIN)
        file.sample(parse, flags=MAIN | fmt.SAMPLE_WAITING, weight_ns=100 * MS)
        file.sample(parse, count=7, flags=fmt.SAMPLE_BORROWED)
        file.sample([], count=7)  # a thread that runs no Python
        with file.region("kernel", fmt.FOR):
            file.sample([MODULE, own("step", 2)], count=4, flags=MAIN)
    file.end()
    worker = SampledFile("t", 101, worker=True, sample=True, token="abc")
    worker.sample([own("task", 3)], flags=MAIN)
    worker.end()


def test_cpu_and_waiting_samples_give_the_wall_time_of_each_group_outside_kernels():
    forge_run()
    assert self_ms(Result("t")) == {
        "load": {"parse": 120},
        "untracked": {"(imports)": 8},
        "background": {"helper": 12, "task": 4},
    }
    assert self_ms(kprof.Trace("t").summary(within="load").to_dict()) == {"load": {"parse": 120}}


def test_samples_are_listed_and_saved_only_if_they_were_asked_for():
    typical("t", token="abc")
    finish_trace("t")
    assert Result("t")["samples"] == [] and not list(Path("t").glob("*.pyisession"))


def test_a_librarys_function_is_named_for_itself_and_not_for_its_decorators():
    file = SampledFile("t", sample=True)
    wrappers = [library(name, "learn/base.py") for name in ("check.<locals>.call", "wrapper")]
    for name, count in (("PCA.fit", 3), ("KMeans.fit", 2)):
        callees = [library(name, "learn/models.py"), library("solve", "learn/linalg.py")]
        file.sample([MODULE, *wrappers, *callees], count=count, flags=MAIN)
    file.sample([MODULE, *wrappers], flags=MAIN)
    file.end()
    assert self_ms(Result("t")) == {"untracked": {"PCA.fit": 12, "KMeans.fit": 8, "call": 4}}


def session_ms():
    session = Session.load("t/samples-abc.pyisession")
    assert session.root_frame() is not None
    return {
        " ".join(frame.partition("\0")[0] for frame in stack): round(seconds * 1000, 6)
        for stack, seconds in session.frame_records
    }


def test_the_session_has_the_main_processs_whole_stacks_with_kernels():
    forge_run()
    finish_trace("t")
    assert session_ms() == {
        "MainThread <module> (imports)": 8,
        "MainThread <module> main.<locals>.parse": 120,
        "MainThread <module> step": 16,
        "other threads helper": 12,
    }


def test_the_session_merges_tiny_branches_into_their_callers_and_loses_no_time():
    file = SampledFile("t", sample=True, token="abc")
    file.sample([MODULE, own("a", 1), own("b", 1), own("large", 1)], weight_ns=10_000 * MS)
    file.sample([MODULE, own("a", 1), own("tiny", 1), own("tinier", 1)], weight_ns=MS)
    file.end()
    finish_trace("t")
    assert session_ms() == {
        "other threads <module> a b large": 10_000,
        "other threads <module> a": 1,
    }


def test_a_damaged_token_or_stack_does_no_harm():
    file = SampledFile("t", sample=True, token="/../../outside")
    file.sample([MODULE], flags=MAIN)
    next_id = len(file._label_ids) + 1
    file.raw_sample(file.define(fmt.Label(fmt.STACK, next_id, "", "", next_id)), path=next_id)
    file.end()
    finish_trace("t")
    assert self_ms(Result("t")) == {"untracked": {"<module>": 4}}
    assert not list(Path().rglob("*.pyisession"))
