"""The limits of control groups, read from folders that imitate Linux's."""

from math import inf

import pytest
from helpers import run_program

from ndengine.engine import cgroups

MIB = 1 << 20


def fake_process(folder, version, group, files, top="/"):
    """A stand-in for /proc/self. Its one hierarchy is mounted from `top` down."""
    for name, text in files.items():
        (folder / "fs" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "fs" / name).write_text(f"{text}\n")
    kind, controllers = ("cgroup2", "") if version == 2 else ("cgroup", "cpu,memory")
    (folder / "cgroup").write_text(f"5:cpuset:/other\n0:{controllers}:{group}\n")
    (folder / "mountinfo").write_text(
        "20 1 8:1 / / rw shared:1 - ext4  rw\n"
        f"30 20 0:3 {top} {folder / 'fs'} rw - {kind} {kind} rw,{controllers}\n"
    )
    return folder


@pytest.mark.parametrize(
    "version, group, files, quota",
    [
        (2, "/", {}, inf),
        (2, "/", {"cpu.max": ""}, inf),
        (2, "/", {"cpu.max": "max 100000"}, inf),
        (2, "/not/mounted", {"cpu.max": "150000 100000"}, 1.5),
        (2, "/a/b", {"a/cpu.max": "200000 100000", "a/b/cpu.max": "800000 100000"}, 2),
        (2, "/b", {"a/cpu.max": "100000 100000"}, inf),
        (1, "/a/b", {"a/cpu.cfs_quota_us": 50000, "a/cpu.cfs_period_us": 100000}, 0.5),
        (1, "/", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}, inf),
    ],
)
def test_cpu_quota(tmp_path, version, group, files, quota):
    assert cgroups.cpu_quota(fake_process(tmp_path, version, group, files)) == quota


@pytest.mark.parametrize(
    "version, top, group, files, limit",
    [
        (2, "/", "/", {"memory.max": "max", "memory.high": "max"}, inf),
        (2, "/", "/a/b", {"a/memory.max": 5, "a/b/memory.max": "max", "c/memory.max": 1}, 5),
        (2, "/", "/a:b", {"a:b/memory.max": 5, "a:b/memory.high": 4}, 4),
        (1, "/", "/", {"memory.limit_in_bytes": 2**63 - 4096}, inf),
        (1, "/", "/a/b", {"a/memory.limit_in_bytes": 7, "a/b/memory.limit_in_bytes": 9}, 7),
        (1, "/box", "/box/a", {"memory.limit_in_bytes": 7, "a/memory.limit_in_bytes": 3}, 3),
        (1, "/box", "/", {"memory.limit_in_bytes": 7}, 7),
    ],
)
def test_memory_limit(tmp_path, version, top, group, files, limit):
    assert cgroups.memory_limit(fake_process(tmp_path, version, group, files, top)) == limit


def test_a_system_without_groups(tmp_path):
    assert cgroups.cpu_quota(tmp_path) == cgroups.memory_limit(tmp_path) == inf


def test_limits_follow_the_group(tmp_path):
    process = fake_process(tmp_path, 2, "/a", {"memory.max": 256 * MIB})
    run_program(
        f"""
        import pathlib, sys, pytest

        for name in [name for name in sys.modules if name.startswith("ndengine")]:
            del sys.modules[name]
        read = pathlib.Path.read_bytes
        pathlib.Path.read_bytes = lambda path: read(
            pathlib.Path(str(path).replace("/proc/self", {str(process)!r}))
        )
        import ndengine as mx
        from ndengine.storage import pool

        assert mx.engine.scheduler.QUEUE_BYTES == 16 << 20
        blocks = [pool.empty((8 << 20,), np.dtype("uint8")) for _ in range(20)]
        del blocks
        assert pool.usage()["idle"] == 32 << 20
        large = pool.empty((120 << 20,), np.dtype("uint8"))
        assert pool.usage()["idle"] == 8 << 20
        with pytest.raises(MemoryError, match="control group"):
            mx.np.ones(100 << 20).wait_to_read()
        with pytest.raises(MemoryError, match="may use 0.2"):
            mx.nd.exp(mx.nd.sparse.zeros("csr", (6000, 6000))).wait_to_read()
        """
    )
