"""Fixture trees of /proc and /sys, laid out as the kernel lays them out."""

from shmpool._base import cgroups

GIB = 1 << 30
NO_LIMIT_V1 = 9223372036854771712


class Machine:
    def __init__(self, root):
        self.root = root
        self.host(64 * GIB, 60 * GIB)

    def memory(self, check=True):
        return cgroups.headroom(str(self.root), check)

    def write(self, path, text):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        # Replaced in one step, since workers may be reading it.
        (draft := file.with_suffix(".new")).write_text(f"{text}\n")
        draft.replace(file)

    def host(self, total, available, kills=0, **others):
        sizes = {"MemTotal": total, "MemFree": 1024, "MemAvailable": available, **others}
        lines = [f"{name}:   {size >> 10} kB" for name, size in sizes.items() if size is not None]
        self.write("proc/meminfo", "\n".join(lines))
        self.write("proc/vmstat", f"pgfault 9\noom_kill {kills}")

    def join(self, version, path="/job", mount_root="/"):
        """Put the process in a cgroup. A v1 host is hybrid, as most are."""
        self.version = version
        if version == 1:
            self.write("proc/self/cgroup", f"5:cpu:/\n4:memory:{path}\n0::/")
            mounts = (
                "30 25 0:26 / /sys/fs/cgroup/unified rw shared:5 - cgroup2 cgroup2 rw\n"
                "31 25 0:27 / /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n"
                f"32 25 0:28 {mount_root} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory"
            )
        else:
            self.write("proc/self/cgroup", f"0::{path}")
            mounts = f"30 25 0:26 {mount_root} /sys/fs/cgroup rw shared:5 - cgroup2 cgroup2 rw"
        self.write("proc/self/mountinfo", f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}")

    def zfs(self, size, least):
        rows = {"c_min": least, "size": size, "l2_size": 7}
        lines = [f"{name:32}4    {value}" for name, value in rows.items()]
        self.write("proc/spl/kstat/zfs/arcstats", "\n".join(["name  type data", *lines]))

    def set(self, name, value, path="job"):
        """Write one file of a cgroup."""
        self.write(f"sys/fs/cgroup/{'memory/' if self.version == 1 else ''}{path}/{name}", value)

    def group(self, limit, charged, cache=0, kills=0, path="job", inherited=NO_LIMIT_V1):
        # "cache" and "file" include shared memory, which cannot be reclaimed.
        lists = f"inactive_file {cache - cache // 4}\n{{}}active_file {cache // 4}"
        if self.version == 1:
            at = f"sys/fs/cgroup/memory/{path}"
            least = min(limit or NO_LIMIT_V1, inherited)
            stat = f"cache {charged}\nhierarchical_memory_limit {least}\ntotal_"
            self.write(f"{at}/memory.limit_in_bytes", limit or NO_LIMIT_V1)
            self.write(f"{at}/memory.usage_in_bytes", charged)
            self.write(f"{at}/memory.stat", stat + lists.format("total_"))
            self.write(f"{at}/memory.oom_control", f"oom_kill_disable 0\noom_kill {kills}")
        else:
            at = f"sys/fs/cgroup/{path}"
            self.write(f"{at}/memory.max", limit or "max")
            self.write(f"{at}/memory.high", "max")
            self.write(f"{at}/memory.current", charged)
            self.write(f"{at}/memory.stat", f"file {charged}\n" + lists.format(""))
            self.write(f"{at}/memory.events", f"oom 7\noom_kill {kills}\noom_group_kill 0")
