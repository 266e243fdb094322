//! The cores and memory that this process may use, inside its cgroup if it has one.

use std::path::Path;

use baton_model::{Error, Result};
use sysinfo::{CpuRefreshKind, System};

use crate::cgroup;

/// What all the workers on a machine share.
pub struct Machine {
    pub name: String,
    pub cores: usize,
    /// Bytes that are free or hold only cached files.
    pub memory: u64,
}

impl Machine {
    pub fn detect() -> Result<Self> {
        let mut system = System::new()
            .map_err(|cause| Error::Device(format!("cannot inspect this machine: {cause}")))?;
        system.refresh_memory();
        system.refresh_cpu_list(CpuRefreshKind::nothing());
        let host = Self {
            name: system.cpus().first().map_or("CPU", |cpu| cpu.brand().trim()).to_owned(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            memory: system.available_memory(),
        };
        Ok(host.confined(Path::new("/")))
    }

    /// What is left of it by this process's cgroups, as the files under `root` describe them.
    fn confined(self, root: &Path) -> Self {
        let cgroups = cgroup::folders(root);
        let cores = cgroups.iter().filter_map(|folder| cgroup::cores(folder));
        let memory = cgroups.iter().filter_map(|folder| cgroup::memory(folder));
        let (cores, memory) =
            (cores.fold(self.cores, Ord::min), memory.fold(self.memory, Ord::min));
        Self { cores, memory, ..self }
    }

    /// One worker's threads.
    pub fn threads(&self, sharers: usize) -> usize {
        (self.cores / sharers).max(1)
    }

    /// One worker's memory. The weights count once, as workers map the same files, and a quarter
    /// of the rest is left to everything else on the machine.
    pub fn budget(&self, weight_bytes: u64, sharers: usize) -> u64 {
        self.memory.saturating_sub(weight_bytes) / 4 * 3 / sharers as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The threads and the budget of a worker on a very large host that has these files.
    fn share(cgroups: &str, files: &[(&str, &str)]) -> (usize, u64) {
        let root = tempfile::tempdir().unwrap();
        let files = files.iter().map(|&(path, text)| (format!("sys/fs/cgroup/{path}"), text));
        for (path, text) in files.chain([("proc/self/cgroup".into(), cgroups)]) {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, format!("{text}\n")).unwrap();
        }
        let host = Machine { name: String::new(), cores: 192, memory: 2 << 40 };
        let machine = host.confined(root.path());
        (machine.threads(1), machine.budget(1 << 30, 1))
    }

    #[test]
    fn a_pod_stays_inside_its_cgroup_of_either_version() {
        // Of 4 GiB, the pod uses one and the weights another.
        let inside = (2, 1536 << 20);
        let v2 = [
            ("pod/cpu.max", "200000 100000"),
            ("pod/memory.max", "4294967296"),
            ("pod/memory.stat", "anon_thp 0\nanon 1073741824\nfile 3000000000"),
            ("pod/box/cpu.max", "max 100000"),
            ("pod/box/memory.max", "max"),
        ];
        assert_eq!(share("0::/pod/box", &v2), inside);
        // A container of version 1 sees its own folder at the top, under the host's name for it.
        let v1 = [
            ("cpu,cpuacct/cpu.cfs_quota_us", "250000"),
            ("cpu,cpuacct/cpu.cfs_period_us", "100000"),
            ("memory/memory.limit_in_bytes", "4294967296"),
            ("memory/memory.stat", "rss 5\ntotal_rss 1073741824"),
        ];
        assert_eq!(share("4:memory:/pod/box\n2:cpu,cpuacct:/pod/box", &v1), inside);
        assert_eq!(share("0::/elsewhere", &v2), (192, 2047 * (768 << 20)));
    }

    #[test]
    fn workers_together_stay_inside_the_machine() {
        let pod = Machine { name: String::new(), cores: 4, memory: 4 << 30 };
        assert_eq!([1, 2, 3, 8].map(|sharers| pod.threads(sharers)), [4, 2, 1, 1]);
        assert_eq!(pod.budget(2 << 30, 3), 512 << 20);
        assert_eq!(pod.budget(5 << 30, 1), 0);
    }
}
