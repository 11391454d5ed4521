"""A fake table of mounts, so that tests can put a folder on a network file system."""

import os

from kprof.tracefile.directory import staging


def fake_mounts(tmp_path, monkeypatch):
    """Install the fake table, and make the folder `disk` the one for scratch files.

    Returns a function that creates a folder, and lists it as a mount of the given type.
    """
    table = tmp_path / "mountinfo"
    table.write_text("1 0 8:1 / / rw - ext4 /dev/sda1 rw\n")
    monkeypatch.setattr(staging, "_MOUNT_TABLE", str(table))
    os.mkdir("disk")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "disk"))

    def mount(name, fs_type):
        os.makedirs(name, exist_ok=True)
        mount_point = os.path.realpath(name).replace(" ", r"\040")
        with table.open("a") as file:
            file.write(f"2 1 0:9 / {mount_point} rw shared:1 - {fs_type} server:/x rw\n")

    return mount
