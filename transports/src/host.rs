//! What the operating system says about this process and its machine.

use rustix::process::{Resource, getrlimit};
use std::{fs, io, os::unix::fs::MetadataExt, path::Path, thread};

/// The host's name, for messages only: it says nothing reliable about addresses.
pub fn name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// Equal for processes that run under one kernel, and so share cores.
pub fn kernel() -> String {
    fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| name())
}

/// Equal, under one kernel, for threads that share a loopback interface.
pub fn network() -> String {
    let namespace = fs::read_link("/proc/thread-self/ns/net");
    namespace.map_or_else(|_| name(), |link| link.to_string_lossy().into_owned())
}

/// The effective user.
pub fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The id of the process that started this one.
pub fn parent() -> u32 {
    std::os::unix::process::parent_id()
}

/// The process `first`, its parent, and so on as far as `/proc` shows.
pub fn lineage(first: u32) -> impl Iterator<Item = u32> {
    std::iter::successors(Some(first), |process| {
        let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    })
}

/// Equal, under one kernel, for processes that share a quota of processor time.
pub fn quota_group() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    groups.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
        let (root, file, unlimited) = match controllers {
            "" => ("/sys/fs/cgroup", "cpu.max", "max"),
            _ if controllers.split(',').any(|it| it == "cpu") => {
                ("/sys/fs/cgroup/cpu", "cpu.cfs_quota_us", "-1")
            }
            _ => return None,
        };
        let limits = |folder: &&Path| {
            fs::read_to_string(folder.join(file)).is_ok_and(|quota| !quota.starts_with(unlimited))
        };
        // Every container calls its own group "/", so only the inode tells them apart.
        let own = Path::new(root).join(path.trim_start_matches('/'));
        Some(fs::metadata(own.ancestors().find(limits)?).ok()?.ino())
    })
}

/// The cores that this thread may run on, and the cgroup's quota if that allows fewer.
pub fn cores() -> (Vec<u16>, Option<u16>) {
    let usable = thread::available_parallelism().map_or(1, |n| n.get() as u16);
    #[cfg(target_os = "linux")]
    if let Ok(mask) = rustix::thread::sched_getaffinity(None) {
        let all = 0..rustix::thread::CpuSet::MAX_CPU as u16;
        let allowed: Vec<u16> = all.filter(|&core| mask.is_set(core.into())).collect();
        let quota = (usize::from(usable) < allowed.len()).then_some(usable);
        return (allowed, quota);
    }
    ((0..usable).collect(), None)
}

/// How many descriptors are open, and how many may be.
pub fn descriptors() -> (u64, u64) {
    let open = fs::read_dir("/dev/fd").map_or(0, |entries| entries.count() as u64);
    (open, getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX))
}

/// If `error` says that descriptors have run out, the limit and how to raise it.
pub fn descriptor_limit(error: &io::Error) -> Option<String> {
    match error.raw_os_error()? {
        libc::EMFILE => {
            let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            Some(format!(
                "the limit of {limit} file descriptors is reached; raise it with `ulimit -n`"
            ))
        }
        libc::ENFILE => Some("the system's limit of open files is reached (fs.file-max)".into()),
        _ => None,
    }
}

/// Asks for huge pages under a long buffer that has not been written yet. It is only a hint.
#[allow(unsafe_code)]
pub fn prefer_huge_pages<T>(buffer: &mut [T]) {
    #[cfg(target_os = "linux")]
    {
        const HUGE: usize = 2 << 20;
        let (bytes, start) = (size_of_val(buffer), buffer.as_mut_ptr().cast::<u8>());
        let skipped = start.align_offset(HUGE);
        let length = bytes.saturating_sub(skipped) / HUGE * HUGE;
        if length > 0 {
            let advice = rustix::mm::Advice::LinuxHugepage;
            // SAFETY: the range lies within `buffer`, and this advice changes no contents.
            let _ = unsafe { rustix::mm::madvise(start.add(skipped).cast(), length, advice) };
        }
    }
    #[cfg(not(target_os = "linux"))]
    let _ = buffer;
}

/// Starts a thread that takes none of the signals meant for the program around it.
#[allow(unsafe_code)]
pub fn spawn_quiet<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<thread::JoinHandle<T>> {
    // SAFETY: a signal set is plain data, for which zeroes are valid, and each call gets pointers
    // to live sets. The new thread inherits the mask, so there is no moment without it.
    let before = unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&raw mut all);
        for fault in [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGPROF] {
            libc::sigdelset(&raw mut all, fault);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const all, &raw mut before);
        before
    };
    let spawned = thread::Builder::new().name(name.to_owned()).spawn(work);
    // SAFETY: `before` was filled in above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, std::ptr::null_mut()) };
    spawned
}
