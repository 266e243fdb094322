//! The cores and memory that this process may use, inside its cgroup if it has one.

use baton_model::{Error, Result};
use sysinfo::{CpuRefreshKind, ProcessRefreshKind, ProcessesToUpdate, System};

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
        let pid = sysinfo::Pid::from_u32(std::process::id());
        let nothing = ProcessRefreshKind::nothing();
        system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, nothing);
        let cgroup = system.process(pid).and_then(|process| process.cgroup_limits());
        let allowed =
            cgroup.map_or(u64::MAX, |limits| limits.total_memory.saturating_sub(limits.rss));
        Ok(Self {
            name: system.cpus().first().map_or("CPU", |cpu| cpu.brand().trim()).to_owned(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            memory: system.available_memory().min(allowed),
        })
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

    #[test]
    fn workers_together_stay_inside_the_machine() {
        let pod = Machine { name: String::new(), cores: 4, memory: 4 << 30 };
        assert_eq!([1, 2, 3, 8].map(|sharers| pod.threads(sharers)), [4, 2, 1, 1]);
        assert_eq!(pod.budget(2 << 30, 3), 512 << 20);
        assert_eq!(pod.budget(5 << 30, 1), 0);
    }
}
