"""Starting real MPI jobs, whose ranks communicate only over loopback or shared memory."""

import glob
import shutil

import pytest

#: The environment in which Open MPI runs several ranks on a small machine, even as root.
OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "MPI4PY_MPIABI": "openmpi",
}


@pytest.fixture(params=["openmpi", "mpich"])
def mpirun(request, monkeypatch, tmp_path_factory):
    """The start of an `mpirun` command line. The test runs once for each implementation of MPI."""
    launcher = f"mpirun.{request.param}"
    if not shutil.which(launcher):
        pytest.skip(f"{launcher} is not installed")
    if request.param == "openmpi":
        # Give each job its own session folder: concurrent jobs race to create a shared one.
        variables = OPEN_MPI | {"OMPI_MCA_orte_tmpdir_base": str(tmp_path_factory.mktemp("ompi"))}
    else:  # mpi4py's wheel looks for the library under a name that Debian does not use
        links = tmp_path_factory.mktemp("mpich")
        (links / "libmpi.so.12").symlink_to(glob.glob("/usr/lib/*/libmpich.so.12")[0])
        variables = {"LD_LIBRARY_PATH": str(links), "MPI4PY_MPIABI": "mpich", "UCX_TLS": "self,sm"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return [launcher, "-iface", "lo"] if request.param == "mpich" else [launcher]
