"""The finding about GPU libraries that kprof cannot see. Small modules stand in for them."""

import sys
from types import ModuleType, SimpleNamespace

import pytest

from kprof.integrations import gpu_libraries
from support import cuda_stub
from support.helpers import Result, recorded


def reported(result):
    """Return the finding's libraries and message, or None."""
    found = [each for each in result["findings"] if each["code"] == "unrecorded-gpu"]
    return (found[0]["data"]["libraries"], found[0]["message"]) if found else None


@pytest.fixture
def install(monkeypatch):
    """A function that puts a module in `sys.modules`. Real GPU libraries are hidden."""
    for name in gpu_libraries._LIBRARIES:
        monkeypatch.delitem(sys.modules, name, raising=False)

    def install(name, **members):
        vars(module := ModuleType(name)).update(members)
        monkeypatch.setitem(sys.modules, name, module)

    return install


@pytest.mark.parametrize("used", [False, True])
def test_pytorch_is_reported_only_if_it_has_started_a_gpu(install, used):
    device = SimpleNamespace(is_initialized=lambda: used)
    install("torch", cuda=device, version=SimpleNamespace(cuda="13.0"))
    with recorded() as result:
        pass
    if used:
        assert reported(result)[1].startswith("The program used a GPU through PyTorch, whose")
    else:
        assert reported(result) is None


@pytest.mark.parametrize(("backends", "expected"), [(["cpu"], None), (["cpu", "cuda"], ["JAX"])])
def test_jax_is_reported_only_with_a_gpu_back_end(install, backends, expected):
    with recorded() as result:
        install("jax")
        install(
            "jax._src.xla_bridge", backends_are_initialized=lambda: True, backends=lambda: backends
        )
    assert (reported(result) or [None])[0] == expected


def test_an_import_with_no_cuda_context_or_an_unrelated_module_is_not_reported(install, capsys):
    for name in ("cupy", "tensorflow", "torch", "jax"):
        install(name)
    with recorded() as result:
        pass
    assert (reported(result), capsys.readouterr().err) == (None, "")


def test_a_killed_program_that_imported_a_gpu_library_may_have_used_it(cli, script):
    script("", "cupy.py")
    done = cli("run", "-o", "t.kprof", script("import cupy, os; os.kill(os.getpid(), 9)"))
    assert "may have used a GPU through CuPy" in " ".join(done.stderr.split())


@pytest.mark.cuda
@pytest.mark.parametrize(("imports", "expected"), [("", []), ("import cupy", ["CuPy"])])
def test_a_cuda_context_that_is_not_numbas_is_reported(cli, script, imports, expected):
    script("", "cupy.py")
    source = f"""
        import ctypes
        from support import cuda_stub
        stub = cuda_stub.install()
        {imports}
        driver = ctypes.CDLL("libcuda.so.1")
        assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(None, 1) == 0
    """
    done = cli("run", "-o", "t.kprof", script(source), env=cuda_stub.ENV)
    assert done.returncode == 0, done.stderr
    assert reported(Result("t.kprof"))[0] == expected
