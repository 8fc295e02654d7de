//! How much memory the machine has, and how much of it this process may use.

use crate::backend::HostMemory;
use std::fs::read_to_string;
use std::path::Path;

/// The machine's memory. Where the system does not say, as much as can be addressed.
pub(super) fn total() -> u64 {
    meminfo("MemTotal:").unwrap_or(isize::MAX as u64)
}

/// What could be had without swapping, where the system says.
pub(in crate::backend) fn available() -> Option<u64> {
    meminfo("MemAvailable:")
}

/// The machine's figures, or those of a control group that allows less.
pub(in crate::backend) fn host_memory() -> HostMemory {
    let machine = HostMemory { total: total(), available: available().unwrap_or(u64::MAX) };
    within_groups(machine, &read_to_string("/proc/self/cgroup").unwrap_or_default(), Path::new("/sys/fs/cgroup"))
}

fn meminfo(name: &str) -> Option<u64> {
    field(Path::new("/proc/meminfo"), name)?.checked_mul(1024)
}

/// The number after `name` at the start of a line.
fn field(file: &Path, name: &str) -> Option<u64> {
    read_to_string(file).ok()?.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}

/// `groups` has a line for each hierarchy that the process is in. Any group above its own can have a limit too.
fn within_groups(mut memory: HostMemory, groups: &str, root: &Path) -> HostMemory {
    for line in groups.lines() {
        let (root, path, [limit, usage, cache]) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", path] => (root.into(), path, ["memory.max", "memory.current", "inactive_file "]),
            [_, "memory", path] => {
                (root.join("memory"), path, ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file "])
            }
            _ => continue,
        };
        for group in Path::new(path.trim_start_matches('/')).ancestors().map(|path| root.join(path)) {
            let Some(limit) = field(&group.join(limit), "") else { continue };
            let cache = field(&group.join("memory.stat"), cache).unwrap_or(0);
            let used = field(&group.join(usage), "").unwrap_or(0).saturating_sub(cache);
            memory.total = memory.total.min(limit);
            memory.available = memory.available.min(limit.saturating_sub(used));
        }
    }
    memory
}

#[test]
fn the_tightest_group_above_the_process_counts_and_its_page_cache_is_available() {
    let root = std::env::temp_dir().join(format!("ebbflow-groups-{}", std::process::id()));
    for (file, text) in [
        ("job/memory.max", "1000\n"),
        ("job/memory.current", "700\n"),
        ("job/memory.stat", "active_file 50\ninactive_file 200\n"),
        ("job/step/memory.max", "max\n"),
        ("memory/memory.limit_in_bytes", "800\n"),
        ("memory/memory.usage_in_bytes", "100\n"),
    ] {
        std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        std::fs::write(root.join(file), text).unwrap();
    }
    let within = |groups| within_groups(HostMemory { total: 5000, available: 4000 }, groups, &root);
    assert_eq!(within("0::/job/step\n"), HostMemory { total: 1000, available: 500 });
    assert_eq!(within("3:cpu:/job\n2:memory:/not/mounted\n"), HostMemory { total: 800, available: 700 });
    assert_eq!(within("0::/\n"), HostMemory { total: 5000, available: 4000 });
    std::fs::remove_dir_all(root).unwrap();
}
