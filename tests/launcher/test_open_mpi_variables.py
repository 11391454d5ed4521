"""Making Open MPI export kprof's environment variables to its ranks."""

import os
import sys

from kprof.launcher import mpi


def test_open_mpi_is_told_which_variables_to_export(tmp_path):
    (tmp_path / "orterun").touch(0o700)
    os.symlink("orterun", "mpirun")
    env = os.environ | {"KPROF_OUTPUT": "t"}
    flags = [word for name in env if name.lstrip("_").startswith("KPROF_") for word in ("-x", name)]
    words = mpi.export_variables(["./mpirun", "a", ":", "b"], env)
    assert words == ["./mpirun", *flags, "a", ":", *flags, "b"]
    assert mpi.export_variables([sys.executable, "a"], env) == [sys.executable, "a"]
    env["OMPI_MCA_mca_base_env_list"] = "MINE"
    assert mpi.export_variables(["./mpirun", "a"], env) == ["./mpirun", "a"]
    assert {"MINE", "KPROF_OUTPUT"} <= set(env["OMPI_MCA_mca_base_env_list"].split(";"))
