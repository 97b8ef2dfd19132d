//! A group that loses a rank, loses another while it recovers, and admits newcomers meanwhile.

use crate::{
    blame::checked_call,
    support::{self, TRANSPORTS, await_cue, cue, cued},
};
use allhands::{
    ErrorKind, Op, Result,
    blocking::Group,
    testing::{Launcher, Rank, Ranks},
};
use fastrand::Rng;
use rustix::process::Signal;
use std::{env, thread, time::Duration};

/// A process keeps its id for life: its first rank, or for a newcomer one of the numbers after.
type Id = usize;

#[derive(Debug)]
pub struct Trial {
    seed: u64,
    size: usize,
    transport: &'static str,
    first: Id,
    /// Whether the first victim is stopped, and woken at the end, rather than killed.
    stopped: bool,
    /// Who is killed once the first fault has been noticed.
    second: Option<Id>,
    newcomers: usize,
    /// How many of the two faults come before the newcomers start.
    newcomers_after: u8,
    delays: [Duration; 2],
    liveness: Duration,
}

impl Trial {
    pub fn new(seed: u64, liveness: Duration) -> Self {
        let mut rng = Rng::with_seed(seed);
        let size = rng.usize(2..=10);
        // Rank 0 has the most duties, and then whoever follows it.
        let mut victims: Vec<Id> = (0..size).collect();
        let spared = rng.usize(..3).min(size);
        rng.shuffle(&mut victims[spared..]);
        let second = (size > 2 && rng.u8(..4) > 0).then(|| victims[1]);
        Self {
            seed,
            size,
            transport: TRANSPORTS[rng.usize(..2)],
            first: victims[0],
            // With fewer ranks, those awake would not be a majority.
            stopped: size > 3 && rng.u8(..8) == 0,
            second,
            newcomers: rng.usize(..3),
            newcomers_after: rng.u8(..3),
            delays: [30_000, 1 << rng.u32(8..15)]
                .map(|most| Duration::from_micros(rng.u64(..most))),
            liveness,
        }
    }

    pub fn run(&self) {
        let options = format!("--seed {} --trials 0 --elastic-trials 1", self.seed);
        Ranks::new(self.size).deadline(crate::HANG + self.liveness * 8).supervise(
            |rank| self.work(&rank),
            |launcher| crate::explaining(&options, self, || self.judge(launcher)),
        );
    }

    fn judge(&self, launcher: &mut Launcher) {
        let folder = launcher.env("ALLHANDS_TRANSPORT", self.transport).rank(0);
        if self.stopped {
            let liveness = humantime::format_duration(self.liveness).to_string();
            launcher.env("ALLHANDS_LIVENESS_TIMEOUT", liveness);
        }
        let mut all = launcher.start_all();
        for process in &mut all {
            process.wait_for("member");
        }
        let survives = |id: &Id| *id != self.first && Some(*id) != self.second;
        let survivors: Vec<Id> = (0..self.size + self.newcomers).filter(survives).collect();

        launcher.env("ALLHANDS_JOIN", "1");
        for faults in 0..3 {
            if faults == self.newcomers_after {
                let ids = self.size..self.size + self.newcomers;
                all.extend(ids.map(|id| launcher.env("CHAOS_ID", id.to_string()).start(0)));
            }
            match (faults, self.second) {
                (0, _) => {
                    thread::sleep(self.delays[0]);
                    let signal = if self.stopped { Signal::STOP } else { Signal::KILL };
                    support::signal(&all[self.first], signal);
                    all[survivors[0]].wait_for("failed");
                }
                (1, Some(second)) => {
                    thread::sleep(self.delays[1]);
                    all[second].kill();
                }
                _ => {}
            }
        }

        for &id in &survivors {
            all[id].wait_for("member");
        }
        cue(&folder, "finish");
        let lists: Vec<String> = survivors.iter().map(|&id| all[id].wait_for("final ")).collect();
        assert!(lists.iter().all(|list| *list == lists[0]), "the members disagree: {lists:?}");
        let mut members: Vec<Id> = serde_json::from_str(&lists[0]).unwrap();
        // Newcomers may have been admitted in any order.
        members[survivors.len() - self.newcomers..].sort_unstable();
        assert_eq!(members, survivors);

        if self.stopped {
            support::signal(&all[self.first], Signal::CONT);
            all[self.first].wait_for("evicted");
        }
        cue(&folder, "exit");
    }

    fn work(&self, rank: &Rank) {
        support::die_with_supervisor();
        let id = env::var("CHAOS_ID").map_or(rank.rank(), |id| id.parse().unwrap());
        loop {
            let mut member = Member { group: Group::from_env().unwrap(), id, ids: Vec::new() };
            match member.serve(rank) {
                Ok(()) => {
                    println!("final {:?}", member.ids.iter().flatten().collect::<Vec<_>>());
                    return await_cue(rank, "exit");
                }
                Err(error) => assert_eq!(error.kind(), ErrorKind::Evicted, "{error}"),
            }
            // A newcomer whose admission was cut short by a fault asks again.
            if id < self.size {
                return println!("evicted");
            }
        }
    }
}

struct Member {
    group: Group,
    id: Id,
    /// Who has each rank, as far as this member can tell from the former ranks alone.
    ids: Vec<Option<Id>>,
}

impl Member {
    /// Works until the supervisor says to finish.
    fn serve(&mut self, rank: &Rank) -> Result<()> {
        loop {
            match self.step(rank) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) => {
                    println!("failed: {error}");
                    let again = |_| self.group.shrink().inspect_err(|error| println!("{error}"));
                    (0..4).map(again).find(Result::is_ok).unwrap_or_else(|| self.group.shrink())?;
                    self.renumber();
                }
            }
        }
    }

    fn step(&mut self, rank: &Rank) -> Result<bool> {
        let told = self.group.allgather_one([self.id, fastrand::usize(..)])?;
        assert_eq!(told[self.group.rank()][0], self.id);
        let ids: Vec<Option<Id>> = told.iter().map(|[id, _]| Some(*id)).collect();
        let as_expected = self.ids.iter().zip(&ids).all(|(old, new)| old.is_none() || old == new);
        assert!(as_expected, "expected the members {:?}, but found {ids:?}", self.ids);
        if self.ids != ids {
            println!("member of {ids:?}");
            self.ids = ids;
        }

        checked_call(&mut self.group, &mut Rng::with_seed(told[0][1] as u64))?;
        if self.group.allreduce_one(cued(rank, "finish"), Op::And)? {
            return Ok(true);
        }
        let size = self.group.size();
        if self.group.grow()? > 0 {
            if self.group.former_ranks().iter().flatten().count() < size {
                println!("failed: a rank was lost while growing");
            }
            self.renumber();
        }
        Ok(false)
    }

    fn renumber(&mut self) {
        let former = self.group.former_ranks();
        self.ids = former.iter().map(|&rank| *self.ids.get(rank?)?).collect();
        println!("regrouped from {former:?}");
    }
}
