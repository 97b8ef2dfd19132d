//! Jobs across hosts made of network namespaces. `.ci/test-namespaces` runs these.
#![allow(unsafe_code)]

mod cuts;
mod exits;
mod forming;
mod idle;
mod resets;

use crate::harness::{Member, SHORT_LIVENESS, failure};
use crate::support::{
    self, eventually, meet,
    network::{self, Network},
};
use allhands::{
    Builder, Error, ErrorKind, Group, Op, Result,
    testing::{Process, Rank, Ranks},
};
use std::{
    cell::Cell,
    env, process,
    sync::mpsc::{self, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

/// What a busy machine may add to a limit that the library promises.
const SLACK: Duration = Duration::from_secs(3);
/// Printed by a rank that has done its part.
const PASSED: &str = "this rank has passed";

/// A process on each of `hosts`, with no interface given.
struct Job<'a> {
    hosts: &'a [usize],
    liveness: Duration,
}

fn across(hosts: &[usize]) -> Job<'_> {
    Job { hosts, liveness: SHORT_LIVENESS }
}

impl Job<'_> {
    fn liveness(self, seconds: u64) -> Self {
        Self { liveness: Duration::from_secs(seconds), ..self }
    }

    /// Runs `body` in a group that has formed and works.
    fn run(self, body: impl Fn(&mut Member, &Scene) + Sync) {
        self.run_unformed(|scene| body(scene.connect(scene.builder()), scene));
    }

    fn run_unformed(self, body: impl Fn(&Scene) + Sync) {
        let body = |rank: Rank| {
            support::die_with_supervisor();
            let network = Network::inherited();
            network.enter(self.hosts[rank.rank()]);
            // SAFETY: the process's other threads are blocked, and read no variables.
            unsafe { env::remove_var("ALLHANDS_INTERFACE") };
            body(&Scene { rank, network, liveness: self.liveness, meetings: Cell::new(0) });
            println!("{PASSED}");
            support::stay();
        };
        Ranks::new(self.hosts.len()).supervise(body, |launcher| {
            let network = Network::new(self.hosts.iter().max().unwrap() + 1);
            let ranks = launcher.env(network::VARIABLE, network.name()).start_all();
            eventually("every rank to pass", || {
                let outputs: Vec<String> = ranks.iter().map(Process::output).collect();
                assert!(!outputs.iter().any(|it| it.contains("panicked")), "a rank failed");
                outputs.iter().all(|output| output.contains(PASSED))
            });
        });
    }
}

/// What a rank has besides its group.
struct Scene {
    rank: Rank,
    network: Network,
    liveness: Duration,
    meetings: Cell<usize>,
}

impl Scene {
    /// The rank that this process began as.
    fn me(&self) -> usize {
        self.rank.rank()
    }

    fn builder(&self) -> Builder {
        Group::builder(self.me(), self.rank.size()).liveness_timeout(self.liveness)
    }

    /// The group is never dropped, so a rank that has passed is no fault for those still at work.
    fn connect(&self, builder: Builder) -> &'static mut Member {
        let builder = builder.connect_timeout(Duration::from_secs(20));
        let group = Box::leak(Box::new(Member::built(builder, &self.rank)));
        group.assert_works();
        self.meet();
        group
    }

    fn meet(&self) {
        meet(&self.rank, &format!("meeting-{}", self.meetings.replace(self.meetings.get() + 1)));
    }

    /// Has rank 0 do something to the network while all ranks are between calls.
    fn change(&self, change: impl FnOnce(&Network)) {
        self.meet();
        if self.me() == 0 {
            change(&self.network);
        }
        self.meet();
    }

    /// Fails the test unless `work` ends within so many liveness timeouts. A call's own timeout
    /// would not do, because it ends in a verdict too.
    #[track_caller]
    fn bounded<T>(&self, timeouts: u32, work: impl FnOnce() -> T) -> T {
        let (limit, caller) = (self.liveness * timeouts + SLACK, std::panic::Location::caller());
        let (_working, ended) = mpsc::channel::<()>();
        thread::spawn(move || {
            let late = ended.recv_timeout(limit) == Err(RecvTimeoutError::Timeout);
            assert!(!late, "{caller}: no outcome after {limit:?}");
        });
        work()
    }

    /// Makes calls for so many liveness timeouts, none of which may fail.
    #[track_caller]
    fn assert_undisturbed(&self, group: &mut Member, timeouts: f64) {
        let end = Instant::now() + self.liveness.mul_f64(timeouts);
        self.bounded(timeouts as u32 + 2, || {
            while !call!(group.allreduce_one(Instant::now() > end, Op::And)).unwrap() {
                exchange(group, 100).unwrap();
                thread::sleep(Duration::from_millis(100));
            }
        });
        self.meet();
    }

    /// The error of calls that need every link, which must come within two liveness timeouts.
    #[track_caller]
    fn next_failure(&self, group: &mut Member) -> Error {
        failure(self.bounded(2, || exchange(group, LONG).and_then(|()| call!(group.barrier()))))
    }

    #[track_caller]
    fn shrink(&self, group: &mut Member) -> Result<()> {
        self.bounded(4, || call!(group.shrink())).inspect_err(|error| println!("{error:?}"))
    }

    /// Shrinks on a network that has healed, which the library may take a moment to find.
    #[track_caller]
    fn shrink_once_healed(&self, group: &mut Member) -> Result<()> {
        self.bounded(4, || {
            loop {
                match call!(group.shrink()).inspect_err(|error| println!("{error:?}")) {
                    Err(error) if error.kind() == ErrorKind::NoQuorum => {}
                    outcome => return outcome,
                }
                thread::sleep(Duration::from_millis(200));
            }
        })
    }

    /// The first ranks of the group's members, once all of its links have been seen to work.
    #[track_caller]
    fn members(&self, group: &mut Member) -> Vec<usize> {
        let gather = || exchange(group, LONG).and_then(|()| call!(group.allgather_one(self.me())));
        self.bounded(2, gather).unwrap()
    }

    /// Shrinks, and checks that exactly `kept` go on while the rest have no quorum.
    #[track_caller]
    fn assert_only_these_go_on(&self, group: &mut Member, kept: &[usize]) {
        let shrunk = self.shrink(group);
        if kept.contains(&self.me()) {
            shrunk.unwrap();
            assert_eq!(self.members(group), kept);
        } else {
            assert!(shrunk.is_err(), "went on as {:?}", self.members(group));
            assert_eq!(failure(shrunk).kind(), ErrorKind::NoQuorum);
        }
    }

    /// Takes the outcome of `shrink` on every rank, and checks that one group goes on, of all the
    /// ranks that were not evicted. Returns those that were.
    #[track_caller]
    fn evicted(&self, group: &mut Member, shrunk: Result<()>) -> Vec<usize> {
        let members = shrunk.map(|()| self.members(group)).inspect_err(|error| {
            assert_eq!(error.kind(), ErrorKind::Evicted, "{error}");
            support::cue(&self.rank, &format!("evicted-{}", self.me()));
        });
        self.meet();
        let is_evicted = |rank: &usize| support::cued(&self.rank, &format!("evicted-{rank}"));
        let (evicted, kept): (Vec<_>, Vec<_>) = (0..self.rank.size()).partition(is_evicted);
        assert!(members.as_ref().ok().is_none_or(|it| *it == kept), "{members:?} of {kept:?}");
        evicted
    }

    /// Ends this rank's part with `fate`, such as a kill.
    fn suffer(&self, victim: usize, fate: fn()) {
        self.meet();
        if self.me() == victim {
            println!("{PASSED}");
            fate();
            support::stay();
        }
    }
}

fn kill() {
    support::kill_self()
}

fn exit() {
    process::exit(0)
}

fn freeze() {
    rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::STOP).unwrap()
}

/// So many bytes for each rank go straight to it, whatever the algorithm for short calls.
const LONG: usize = 256 << 10;

/// Sends `length` bytes from every rank to every rank, and checks them.
fn exchange(group: &mut Member, length: usize) -> Result<()> {
    let (rank, size) = group.place();
    let (input, mut output) = (vec![rank as u8; length * size], vec![u8::MAX; length * size]);
    call!(group.alltoall(&input, &mut output))?;
    let right = |(from, part): (usize, &[u8])| part == vec![from as u8; length];
    assert!(output.chunks(length).enumerate().all(right), "a wrong result");
    Ok(())
}
