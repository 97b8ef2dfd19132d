//! Runs one test body on either API, on any placement, and beside dying processes.

use crate::support::{self, TRANSPORTS};
use allhands::{
    Builder, Error, ErrorKind, Group, Op, Transport, blocking,
    internal::Tuning,
    testing::{Launcher, Process, Rank, Ranks},
};
use std::{
    fmt::Debug,
    fs,
    io::{BufRead, BufReader},
    net::{Ipv4Addr, TcpListener},
    ops::RangeInclusive,
    sync::Arc,
    time::Duration,
};
use tokio::runtime::{self, Runtime};

/// Long enough that a busy machine does not look frozen, short enough to wait for.
pub const SHORT_LIVENESS: Duration = Duration::from_secs(2);
/// Gives the others time to get inside a call. Tests must pass even if they do not.
pub const MOMENT: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, Debug)]
pub enum Api {
    Async,
    Blocking,
}

pub const APIS: [Api; 2] = [Api::Async, Api::Blocking];

/// A group behind either API. See `call!`.
pub enum Member {
    Async(Box<Group>),
    Blocking(Box<blocking::Group>),
}

/// Makes a call on a [`Member`]: `call!(group.barrier())`.
macro_rules! call {
    ($group:ident . $($call:tt)+) => {
        match $group.either() {
            $crate::harness::Member::Async(group) => $crate::harness::drive(group.$($call)+),
            $crate::harness::Member::Blocking(group) => group.$($call)+,
        }
    };
}

/// The same, for the methods that are not async.
macro_rules! ask {
    ($group:ident . $($call:tt)+) => {
        match $group.either() {
            $crate::harness::Member::Async(group) => group.$($call)+,
            $crate::harness::Member::Blocking(group) => group.$($call)+,
        }
    };
}

/// Runs a future on this thread's runtime, which lasts from call to call.
pub fn drive<F: Future>(future: F) -> F::Output {
    thread_local! {
        static RUNTIME: Runtime =
            runtime::Builder::new_current_thread().enable_all().build().unwrap();
    }
    RUNTIME.with(|runtime| runtime.block_on(future))
}

impl From<Group> for Member {
    fn from(group: Group) -> Self {
        Self::Async(Box::new(group))
    }
}

impl From<blocking::Group> for Member {
    fn from(group: blocking::Group) -> Self {
        Self::Blocking(Box::new(group))
    }
}

impl Member {
    #[track_caller]
    pub fn new(api: Api, builder: Builder, rank: &Rank) -> Self {
        match api {
            Api::Async => drive(builder.connect(rank.store())).unwrap().into(),
            Api::Blocking => builder.blocking().connect(rank.store()).unwrap().into(),
        }
    }

    /// Even ranks use one API and odd ranks the other, so that one run covers both.
    #[track_caller]
    pub fn of(rank: &Rank) -> Self {
        Self::built(rank.builder(), rank)
    }

    #[track_caller]
    pub fn built(builder: Builder, rank: &Rank) -> Self {
        Self::new(APIS[rank.rank() % 2], builder, rank)
    }

    /// Lets the macros take a `Member` or a reference to one.
    pub fn either(&mut self) -> &mut Self {
        self
    }

    /// The rank and the size.
    pub fn place(&mut self) -> (usize, usize) {
        (ask!(self.rank()), ask!(self.size()))
    }

    pub fn split(&mut self, colour: u64, key: i64) -> Self {
        match self {
            Self::Async(group) => drive(group.split(colour, key)).unwrap().into(),
            Self::Blocking(group) => group.split(colour, key).unwrap().into(),
        }
    }

    pub fn duplicate(&mut self) -> Self {
        match self {
            Self::Async(group) => drive(group.duplicate()).unwrap().into(),
            Self::Blocking(group) => group.duplicate().unwrap().into(),
        }
    }

    pub fn subgroup(&mut self, ranks: &[usize]) -> allhands::Result<Self> {
        match self {
            Self::Async(group) => drive(group.subgroup(ranks)).map(Self::from),
            Self::Blocking(group) => group.subgroup(ranks).map(Self::from),
        }
    }

    /// Checks a short sum and a long one.
    #[track_caller]
    pub fn assert_works(&mut self) {
        let (rank, size) = self.place();
        for length in [1, 70_000] {
            let mut values = vec![rank + 1; length];
            call!(self.allreduce(&mut values, Op::Sum)).unwrap();
            assert!(values.iter().all(|&sum| sum == size * (size + 1) / 2), "a wrong sum");
        }
    }
}

/// Where the ranks are.
#[derive(Clone, Copy, Debug)]
pub enum Placement {
    Tcp(usize),
    Shared(usize),
    /// Each rank's host.
    Hosts(&'static [u32]),
}

pub const MIXED: [Placement; 5] = [
    Placement::Hosts(&[0, 1, 1, 1]),
    Placement::Hosts(&[0, 0, 1, 1]),
    Placement::Hosts(&[0, 0, 0, 1, 2, 2]),
    Placement::Hosts(&[1, 0, 1, 0, 1]),
    Placement::Hosts(&[0, 1, 2, 0, 1, 2, 2, 1, 0]),
];

/// Four ranks on TCP, on shared memory, and interleaved on two hosts.
pub const FOUR: [Placement; 3] =
    [Placement::Tcp(4), Placement::Shared(4), Placement::Hosts(&[0, 1, 0, 1])];

impl Placement {
    pub fn size(self) -> usize {
        match self {
            Self::Tcp(size) | Self::Shared(size) => size,
            Self::Hosts(hosts) => hosts.len(),
        }
    }

    pub fn builder(self, rank: &Rank, mut tuning: Tuning) -> Builder {
        if let Self::Hosts(hosts) = self {
            tuning.host = Some(hosts[rank.rank()]);
        }
        let transport = if matches!(self, Self::Tcp(_)) { Transport::Tcp } else { Transport::Auto };
        rank.builder().transport(transport).tuning(tuning)
    }
}

/// Runs `body` as threads, on each placement with each API.
#[track_caller]
pub fn on_each(
    placements: impl IntoIterator<Item = Placement>,
    body: impl Fn(&mut Member, &Rank) + Send + Sync + 'static,
) {
    let body = Arc::new(body);
    for placement in placements {
        for api in APIS {
            println!("{placement:?}, {api:?}");
            let body = body.clone();
            Ranks::new(placement.size()).threads(move |rank| {
                let builder = placement.builder(&rank, Tuning::default());
                body(&mut Member::new(api, builder, &rank), &rank);
            });
        }
    }
}

/// Supervises processes once on each transport.
#[track_caller]
pub fn supervise(size: usize, body: impl Fn(Rank) + Sync, supervisor: impl Fn(&mut Launcher)) {
    for transport in TRANSPORTS {
        let body = |rank| {
            support::die_with_supervisor();
            body(rank);
        };
        Ranks::new(size).supervise(body, |launcher| {
            println!("ALLHANDS_TRANSPORT={transport}");
            supervisor(launcher.env("ALLHANDS_TRANSPORT", transport));
        });
    }
}

/// Runs processes on each transport. All but the victims must pass.
#[track_caller]
pub fn processes(size: usize, victims: &[usize], body: impl Fn(Rank) + Sync) {
    supervise(size, body, |launcher| assert_pass(&mut launcher.start_all(), victims));
}

#[track_caller]
pub fn assert_pass(processes: &mut [Process], except: &[usize]) {
    for (index, process) in processes.iter_mut().enumerate() {
        if !except.contains(&index) {
            let status = process.wait();
            assert!(status.success(), "process {index} failed with {status}");
        }
    }
}

/// Starts all ranks, and waits until each has printed `ready`.
pub fn start_ready(launcher: &mut Launcher) -> Vec<Process> {
    let mut processes = launcher.start_all();
    for process in &mut processes {
        process.wait_for("ready");
    }
    processes
}

/// The error of a call that must fail. Unlike `unwrap_err`, this takes any `T`.
#[track_caller]
pub fn failure<T>(result: allhands::Result<T>) -> Error {
    let Err(error) = result else { panic!("the call succeeded") };
    println!("{:?}: {error}", error.kind());
    error
}

#[track_caller]
pub fn assert_verdict<T>(
    result: allhands::Result<T>,
    kind: ErrorKind,
    culprits: &[usize],
) -> Error {
    let error = failure(result);
    assert_eq!((error.kind(), error.culprits()), (kind, culprits), "{error}");
    if let [culprit] = culprits {
        assert_says(&error, &[&format!("rank {culprit}")]);
    }
    error
}

#[track_caller]
pub fn assert_says(error: &Error, words: &[&str]) {
    for word in words {
        assert!(error.to_string().contains(word), "no {word:?} in: {error}");
    }
}

/// Compares long slices without printing them.
#[track_caller]
pub fn assert_same<T: PartialEq + Debug>(got: &[T], expected: &[T], what: &str) {
    assert_eq!(got.len(), expected.len(), "{what}: the length");
    if let Some(at) = got.iter().zip(expected).position(|(a, b)| a != b) {
        panic!("{what}: element {at} is {:?}, not {:?}", got[at], expected[at]);
    }
}

/// Free ports below the range that the kernel hands out, so that they stay free.
pub fn free_ports(count: u16) -> RangeInclusive<u16> {
    let candidates = std::iter::repeat_with(|| fastrand::u16(20_000..32_000));
    let free = |port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok();
    let mut ranges = candidates.take(1000).map(|low| low..=low + count - 1);
    ranges.find(|range| range.clone().all(free)).expect("no free ports")
}

/// The IPv4 addresses and ports that this process listens on.
pub fn listeners() -> Vec<(Ipv4Addr, u16)> {
    let ours = support::descriptors("self");
    let parse = |line: String| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let (address, port) = fields[1].split_once(':')?;
        let address = u32::from_str_radix(address, 16).ok()?.to_ne_bytes().into();
        ours.contains(&format!("socket:[{}]", fields[9]))
            .then_some((address, u16::from_str_radix(port, 16).ok()?))
    };
    // Listeners come first, and the connections after them can run to megabytes.
    let lines = BufReader::new(fs::File::open("/proc/self/net/tcp").unwrap()).lines().skip(1);
    lines.map(Result::unwrap).take_while(|line| line.contains(" 0A ")).filter_map(parse).collect()
}

/// What a process could leak: its descriptors, threads and shared mappings.
pub fn holdings() -> [usize; 3] {
    [support::descriptors("self").len(), support::threads().len(), support::shared_mappings().len()]
}

/// Waits, since a drop does not wait for the background thread to end.
#[track_caller]
pub fn assert_holdings_return_to(before: [usize; 3]) {
    let what =
        format!("descriptors, threads and mappings to fall from {:?} to {before:?}", holdings());
    support::eventually(&what, || holdings().iter().zip(before).all(|(&now, then)| now <= then));
}
