//! Machines on simulated time, joined by links with random delays that can be cut.

use super::{
    Attempt, Evidence, Mode, Time,
    gossip::Action,
    machine::{Activity, Machine, Probe},
    notes::{Message, Status},
};
use crate::types::signature::{Operation, Signature};
use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

pub const LIVENESS: Duration = Duration::from_secs(4);
pub const TIMEOUT: Duration = Duration::from_secs(90);

/// The application's side of a rank, which tests set by hand.
#[derive(Default)]
pub struct Application(pub Status);

impl Probe for Application {
    fn activity(&self) -> Activity {
        let (entered, parked) = (self.0.calls.len() as u64, !self.0.awaited.is_empty());
        Activity { serial: entered, mode: self.0.mode, entered, parked, timeout: TIMEOUT }
    }

    fn calls(&self) -> Vec<Signature> {
        self.0.calls.clone()
    }

    fn status(&self) -> Status {
        self.0.clone()
    }
}

enum Event {
    Timer,
    Dialled(usize),
    Linked(usize),
    Message(usize, Message),
    Broken(usize),
    Refused(usize),
}

pub struct World {
    pub machines: Vec<Machine>,
    pub applications: Vec<Application>,
    pub random: fastrand::Rng,
    pub now: Time,
    pub warnings: Vec<(usize, String)>,
    pub dead: BTreeSet<usize>,
    /// What reaches these ranks waits until they go on.
    pub stopped: BTreeSet<usize>,
    /// What passes between these ranks and the others waits until the cut heals.
    pub cut: BTreeSet<usize>,
    events: BTreeMap<(Time, u64), (usize, Event)>,
    held: Vec<(usize, Event)>,
    timers: Vec<Time>,
    /// When the last event on each link arrives, since links keep order.
    links: BTreeMap<(usize, usize), Time>,
    serial: u64,
}

impl World {
    /// A group that has formed, and whose ranks are between calls.
    pub fn new(size: usize, seed: u64) -> Self {
        let (now, warnings, dead, stopped, cut, events, held, links, serial) = Default::default();
        let machines = (0..size).map(|rank| Machine::new(rank, size, LIVENESS)).collect();
        let applications = (0..size).map(|_| Application::default()).collect();
        let (random, timers) = (fastrand::Rng::with_seed(seed), vec![Time::ZERO; size]);
        let mut world = Self {
            machines,
            applications,
            random,
            now,
            warnings,
            dead,
            stopped,
            cut,
            events,
            held,
            timers,
            links,
            serial,
        };
        for rank in 0..size {
            world.enter(rank, Signature::new(Operation::Connect));
            world.applications[rank].0.mode = Mode::Idle;
            world.schedule(Time::ZERO, rank, Event::Timer);
        }
        let settle = world.random.u64(200..2000);
        world.run(Duration::from_millis(settle));
        world
    }

    pub fn enter(&mut self, rank: usize, mut call: Signature) -> Signature {
        let status = &mut self.applications[rank].0;
        call.0[0] = status.calls.len() as u64;
        status.calls.push(call);
        status.mode = Mode::Call;
        call
    }

    pub fn report(&mut self, rank: usize, evidence: Evidence) {
        self.step(rank, |machine| machine.report(evidence));
    }

    pub fn shrink(&mut self, rank: usize) {
        self.applications[rank].0.mode = Mode::Idle;
        self.step(rank, |machine| {
            machine.regroup(Some(Attempt { window: TIMEOUT, min_size: 1, newcomers: Vec::new() }))
        });
    }

    pub fn leave(&mut self, rank: usize) {
        let calls = self.applications[rank].calls();
        self.step(rank, |machine| machine.leave(calls, None));
        self.kill(rank);
    }

    pub fn kill(&mut self, rank: usize) {
        self.dead.insert(rank);
        let peers: Vec<usize> =
            self.links.keys().filter(|link| link.1 == rank).map(|link| link.0).collect();
        peers.into_iter().for_each(|peer| self.transmit(rank, peer, Event::Broken(rank)));
    }

    /// Both ends see their link reset, though both are alive.
    pub fn reset(&mut self, one: usize, other: usize) {
        self.transmit(one, other, Event::Broken(one));
        self.transmit(other, one, Event::Broken(other));
    }

    /// Resumes the stopped ranks and heals the cut.
    pub fn mend(&mut self) {
        (self.stopped, self.cut) = Default::default();
        for (rank, event) in std::mem::take(&mut self.held) {
            self.schedule(self.now, rank, event);
        }
    }

    pub fn running(&self) -> Vec<usize> {
        (0..self.machines.len())
            .filter(|rank| !self.dead.contains(rank) && !self.stopped.contains(rank))
            .collect()
    }

    pub fn run(&mut self, span: Duration) {
        let end = self.now + span;
        while let Some(entry) = self.events.first_entry().filter(|entry| entry.key().0 <= end) {
            self.now = entry.key().0;
            let (rank, event) = entry.remove();
            self.deliver(rank, event);
        }
        self.now = end;
    }

    fn deliver(&mut self, rank: usize, event: Event) {
        let across = match event {
            Event::Timer => false,
            Event::Dialled(from)
            | Event::Linked(from)
            | Event::Message(from, _)
            | Event::Broken(from)
            | Event::Refused(from) => self.cut.contains(&from) != self.cut.contains(&rank),
        };
        match event {
            event if across || (self.stopped.contains(&rank) && !self.dead.contains(&rank)) => {
                self.held.push((rank, event))
            }
            Event::Dialled(from) if self.dead.contains(&rank) => {
                self.transmit(rank, from, Event::Refused(rank))
            }
            Event::Dialled(from) => {
                self.transmit(rank, from, Event::Linked(rank));
                self.step(rank, |machine| machine.linked(from));
            }
            Event::Timer if self.timers[rank] > self.now => {}
            Event::Timer => {
                self.timers[rank] = Time::MAX;
                self.step(rank, |_| {});
            }
            Event::Linked(peer) => self.step(rank, |machine| machine.linked(peer)),
            Event::Message(from, message) => {
                self.step(rank, |machine| machine.receive(from, message))
            }
            Event::Broken(peer) => {
                let mut unexplained = false;
                self.step(rank, |machine| unexplained = machine.gossip.broke(peer));
                if unexplained {
                    self.transmit(rank, peer, Event::Dialled(rank));
                }
            }
            Event::Refused(peer) => self.step(rank, |machine| machine.gossip.closed(peer)),
        }
    }

    fn step(&mut self, rank: usize, input: impl FnOnce(&mut Machine)) {
        if self.dead.contains(&rank) {
            return;
        }
        let machine = &mut self.machines[rank];
        machine.advance(self.now);
        input(machine);
        let due = self.now + machine.poll(&self.applications[rank]);
        for action in machine.take_actions() {
            match action {
                Action::Dial(peer) => self.transmit(rank, peer, Event::Dialled(rank)),
                Action::Send(peer, message) | Action::SendSoon(peer, message) => {
                    self.transmit(rank, peer, Event::Message(rank, message))
                }
                Action::Warn(text) => self.warnings.push((rank, text)),
            }
        }
        if due < self.timers[rank] {
            self.timers[rank] = due;
            self.schedule(due, rank, Event::Timer);
        }
    }

    fn transmit(&mut self, from: usize, to: usize, event: Event) {
        let arrives = self.now + Duration::from_micros(self.random.u64(10..20_000));
        let last = self.links.entry((from, to)).or_default();
        *last = arrives.max(*last);
        let arrives = *last;
        self.schedule(arrives, to, event);
    }

    fn schedule(&mut self, at: Time, rank: usize, event: Event) {
        self.serial += 1;
        self.events.insert((at, self.serial), (rank, event));
    }
}
