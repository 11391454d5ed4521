"""kprof's pytest plugin, in a pytest run of its own."""

import os

import kprof


def test_the_plugin_loads_kprof_only_for_its_fixture(script, python):
    tests = """
        import os, sys
        def test_without():
            assert "kprof" not in sys.modules and not os.path.exists("out")
        def test_with(kprof_events):
            import kprof, kprof.testing
            kprof.mark("seen")
            kprof.testing.assert_sequence(kprof_events, "unseen")
        def test_fresh(kprof_events):
            assert kprof_events.events == []
    """
    arguments = ["-W", "error", "-p", "no:hypothesispytest", script(tests, "test_user.py")]
    done = python("-m", "pytest", *arguments, env={"KPROF_OUTPUT": os.path.abspath("out")})
    assert "1 failed, 2 passed in" in done.stdout
    assert 'ProfileEvent: {name = "seen"}' in done.stdout
    assert "_sequence.py" not in done.stdout


def test_pytest_does_not_warn_when_an_installed_kprof_is_imported_first(script, cli):
    # pytest finds the modules to rewrite in a wheel's list of files. An editable install has no
    # such list, so this imitates an installed wheel.
    os.makedirs("site/like_kprof-1.dist-info")
    script("Name: like_kprof\nVersion: 1", "site/like_kprof-1.dist-info/METADATA")
    script("[pytest11]\nkprof = _kprof_pytest", "site/like_kprof-1.dist-info/entry_points.txt")
    script("kprof/__init__.py,,", "site/like_kprof-1.dist-info/RECORD")
    os.symlink(os.path.dirname(kprof.__file__), "site/kprof")
    test = script("def test_nothing(): ...", "test_user.py")
    done = cli(
        "run", "-m", "pytest", "-W", "error", test, env={"PYTHONPATH": os.path.abspath("site")}
    )
    assert "1 passed in" in done.stdout
