//! A group that loses a rank, loses another while it recovers, and admits newcomers meanwhile.

use crate::{
    member::{ID, Id, Member},
    support::{self, TRANSPORTS, await_cue, cue, cued},
    work::{self, Work},
};
use allhands::{
    ErrorKind, Op, Result,
    blocking::Group,
    testing::{Launcher, Rank, Ranks},
};
use fastrand::Rng;
use rustix::process::Signal;
use std::{env, thread, time::Duration};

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
        Ranks::new(self.size)
            .deadline(crate::HANG + self.liveness * 8)
            .supervise(|rank| self.work(&rank), |launcher| self.judge(launcher));
    }

    fn judge(&self, launcher: &mut Launcher) {
        println!("{self:?}");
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
                all.extend(ids.map(|id| launcher.env(ID, id.to_string()).start(0)));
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
        let id = env::var(ID).map_or(rank.rank(), |id| id.parse().unwrap());
        loop {
            let mut member =
                Member::new(Group::from_env().unwrap(), Work::new(work::LONG), id, self.seed);
            match serve(&mut member, rank) {
                Ok(()) => {
                    println!("final {:?}", member.members());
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

/// Works until the supervisor says to finish.
fn serve(member: &mut Member, rank: &Rank) -> Result<()> {
    loop {
        match step(member, rank) {
            Ok(true) => return Ok(()),
            Ok(false) => {}
            Err(error) => {
                println!("failed: {error}");
                let again = |_| member.shrink().inspect_err(|error| println!("{error}"));
                (0..4).map(again).find(Result::is_ok).unwrap_or_else(|| member.shrink())?;
            }
        }
    }
}

fn step(member: &mut Member, rank: &Rank) -> Result<bool> {
    let known = member.ids.clone();
    let mut rng = member.roll_call()?;
    if member.ids != known {
        println!("member of {:?}", member.members());
    }
    for _ in 0..2 {
        member.work.any(&mut member.group, &mut rng).map_err(|failure| failure.error)?;
    }
    if member.group.allreduce_one(cued(rank, "finish"), Op::And)? {
        return Ok(true);
    }
    let size = member.group.size();
    if member.grow()? && member.group.former_ranks().iter().flatten().count() < size {
        println!("failed: a rank was lost while growing");
    }
    Ok(false)
}
