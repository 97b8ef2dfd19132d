//! What the tests, the chaos run and the benchmarks all need to steer and measure processes.
// Each of those targets uses a different part.
#![allow(dead_code)]

pub mod network;
pub mod proxy;

use allhands::testing::{Process, Rank};
use rustix::process::{self, Pid, Resource, Rlimit, Signal};
use std::{
    fs, thread,
    time::{Duration, Instant, SystemTime},
};

/// The values of `ALLHANDS_TRANSPORT`. On one host, `auto` is shared memory.
pub const TRANSPORTS: [&str; 2] = ["tcp", "auto"];

const SLOWEST_POLL: Duration = Duration::from_millis(20);

/// Polls until `done`, and panics if that takes absurdly long.
#[track_caller]
pub fn eventually(what: &str, mut done: impl FnMut() -> bool) {
    let began = Instant::now();
    while !done() {
        assert!(began.elapsed() < Duration::from_secs(100), "gave up waiting for: {what}");
        // Many processes may wait side by side for seconds.
        thread::sleep(Duration::from_millis(2).max(began.elapsed() / 50).min(SLOWEST_POLL));
    }
}

/// Tells the other processes something without using the group.
pub fn cue(rank: &Rank, name: &str) {
    fs::write(rank.folder().join(name), "").unwrap();
}

pub fn cued(rank: &Rank, name: &str) -> bool {
    rank.folder().join(name).exists()
}

#[track_caller]
pub fn await_cue(rank: &Rank, name: &str) {
    eventually(name, || cued(rank, name));
}

/// A barrier that does not use the group. One goes before each fault, whose news would otherwise
/// fail a rank that is still in an earlier call.
#[track_caller]
pub fn meet(rank: &Rank, name: &str) {
    cue(rank, &format!("{name}-{}", rank.rank()));
    for other in 0..rank.size() {
        await_cue(rank, &format!("{name}-{other}"));
    }
}

pub fn signal(target: &Process, signal: Signal) {
    process::kill_process(Pid::from_raw(target.id() as i32).unwrap(), signal).unwrap();
}

/// Returns once every thread of the process has stopped.
pub fn stop(target: &Process) {
    signal(target, Signal::STOP);
    let pid = Pid::from_raw(target.id() as i32);
    process::waitpid(pid, process::WaitOptions::UNTRACED).unwrap();
}

/// A stopped process cannot notice that its supervisor has gone, so the kernel must end it. Only Linux
/// can.
pub fn die_with_supervisor() {
    #[cfg(target_os = "linux")]
    process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
}

/// Keeps the process, and all that it holds, until its supervisor ends it.
pub fn stay() -> ! {
    loop {
        thread::park();
    }
}

pub fn kill_self() -> ! {
    process::kill_process(process::getpid(), Signal::KILL).unwrap();
    unreachable!("SIGKILL cannot be survived")
}

/// Sets the soft limit on descriptors, or with `None` raises it as far as it goes.
pub fn limit_descriptors(limit: Option<u64>) {
    let maximum = process::getrlimit(Resource::Nofile).maximum;
    process::setrlimit(Resource::Nofile, Rlimit { current: limit.or(maximum), maximum }).unwrap();
}

/// Microseconds on a clock that all processes share.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_micros() as u64
}

/// A field of a file such as `/proc/self/status`.
pub fn field(file: &str, name: &str) -> String {
    let text = fs::read_to_string(file).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap_or_else(|| panic!("no {name} in {file}")).trim().to_owned()
}

/// A field that is given in kB, in bytes.
pub fn memory(file: &str, name: &str) -> usize {
    field(file, name).trim_end_matches(" kB").parse::<usize>().unwrap() * 1024
}

/// What a process's descriptors refer to. `process` is an id, or `self`.
pub fn descriptors(process: &str) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    let targets = entries.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    targets.map(|target| target.to_string_lossy().into_owned()).collect()
}

/// The folders in `/proc` of this process's threads.
pub fn threads() -> Vec<String> {
    let entries = fs::read_dir("/proc/self/task").unwrap();
    entries.map(|entry| entry.unwrap().path().to_string_lossy().into_owned()).collect()
}

/// The processor time of this process's living threads.
pub fn processor_time() -> Duration {
    let nanoseconds = |thread: &String| {
        let statistics = fs::read_to_string(format!("{thread}/schedstat")).ok()?;
        statistics.split(' ').next()?.parse::<u64>().ok()
    };
    let total = threads().iter().filter_map(nanoseconds).sum();
    assert!(total > 0, "this kernel does not account for processor time in /proc");
    Duration::from_nanos(total)
}

/// The lengths of this process's shared mappings.
pub fn shared_mappings() -> Vec<usize> {
    let length = |line: &str| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        let address = |text| usize::from_str_radix(text, 16).unwrap();
        (rest.as_bytes()[3] == b's').then(|| address(end) - address(start))
    };
    fs::read_to_string("/proc/self/maps").unwrap().lines().filter_map(length).collect()
}

/// The median, the 99th percentile and the worst of some microseconds, as text.
pub fn spread(microseconds: &mut [u64]) -> String {
    microseconds.sort_unstable();
    let at = |percent: usize| {
        microseconds[(microseconds.len() * percent).div_ceil(100) - 1] as f64 / 1e3
    };
    format!("median {:7.1} ms   p99 {:7.1} ms   worst {:7.1} ms", at(50), at(99), at(100))
}
