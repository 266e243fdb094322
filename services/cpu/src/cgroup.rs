//! The limits of cgroups of version 1 and 2. A file that is absent or holds no number sets none.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

/// The folders of this process's cgroups and of all above them, each of which may limit it.
pub fn folders(root: &Path) -> Vec<PathBuf> {
    let list = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let entries = list.lines().filter_map(|line| line.split_once(':')?.1.split_once(":/"));
    let lineage = |(controllers, path)| {
        let mount = root.join("sys/fs/cgroup").join(controllers);
        Path::new::<str>(path).ancestors().map(move |above| mount.join(above))
    };
    entries.flat_map(lineage).collect()
}

/// The whole cores in its quota, and at least one.
pub fn cores(folder: &Path) -> Option<usize> {
    let v2 = || number(folder, "cpu.max", 0).zip(number(folder, "cpu.max", 1));
    let v1 = || number(folder, "cpu.cfs_quota_us", 0).zip(number(folder, "cpu.cfs_period_us", 0));
    let (quota, period) = v2().or_else(v1)?;
    Some(quota.checked_div(period)?.max(1) as usize)
}

/// The bytes of its limit that are free or hold only cached files.
pub fn memory(folder: &Path) -> Option<u64> {
    let versions = [("memory.max", "anon "), ("memory.limit_in_bytes", "total_rss ")];
    let (limit, key) =
        versions.into_iter().find_map(|(file, key)| Some((number(folder, file, 0)?, key)))?;
    let counts = read_to_string(folder.join("memory.stat")).unwrap_or_default();
    let used = counts.lines().find_map(|line| line.strip_prefix(key)?.parse().ok());
    Some(limit.saturating_sub(used.unwrap_or(0)))
}

fn number(folder: &Path, file: &str, index: usize) -> Option<u64> {
    read_to_string(folder.join(file)).ok()?.split_whitespace().nth(index)?.parse().ok()
}
