//! One fault at a random moment, which every survivor must lay at the same door.

use crate::{
    pool,
    support::{self, TRANSPORTS, now},
    work::{self, Failure, Work},
};
use allhands::{
    AbortHandle, ErrorKind, Op,
    testing::{Launcher, Rank, Ranks},
};
use fastrand::Rng;
use std::{thread, time::Duration};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Kill,
    Stop,
    Abort,
    Mismatch,
}

#[derive(Debug)]
pub struct Trial {
    seed: u64,
    size: usize,
    transport: &'static str,
    fault: Fault,
    victim: usize,
    /// The fault strikes `delay` after the victim has come to this call, and a mismatch in it.
    call: u64,
    delay: Duration,
    liveness: Duration,
}

impl Trial {
    pub fn new(seed: u64, liveness: Duration) -> Self {
        use Fault::{Abort, Kill, Mismatch, Stop};
        let mut rng = Rng::with_seed(seed);
        let size = rng.usize(2..=16);
        Self {
            seed,
            size,
            transport: TRANSPORTS[rng.usize(..2)],
            // Stops are rarer because each lasts a whole liveness timeout.
            fault: [Kill, Kill, Kill, Stop, Abort, Abort, Mismatch, Mismatch][rng.usize(..8)],
            victim: rng.usize(..size),
            delay: Duration::from_micros(rng.u64(..10_000)),
            call: rng.u64(..12),
            liveness,
        }
    }

    pub fn run(&self) {
        Ranks::new(self.size).deadline(crate::HANG + self.liveness * 4).supervise(
            |rank| self.work(&rank),
            |launcher| pool::report(&format!("{:?}", self.fault), Some(self.judge(launcher))),
        );
    }

    /// Returns the microseconds until the last survivor knew.
    fn judge(&self, launcher: &mut Launcher) -> u64 {
        println!("{self:?}");
        let mut ranks = launcher.env("ALLHANDS_TRANSPORT", self.transport).start_all();
        ranks[self.victim].wait_for("due");
        thread::sleep(self.delay);
        let (victim, mut struck) = (&mut ranks[self.victim], now());
        match self.fault {
            Fault::Kill => victim.kill(),
            Fault::Stop => support::stop(victim),
            Fault::Abort | Fault::Mismatch => struck = victim.wait_for("struck ").parse().unwrap(),
        }

        let mut last = struck;
        for (index, rank) in ranks.iter_mut().enumerate() {
            if index != self.victim || matches!(self.fault, Fault::Abort | Fault::Mismatch) {
                last = last.max(rank.wait_for("knew ").parse().unwrap());
                assert!(rank.wait().success(), "rank {index} reached the wrong verdict");
            }
        }
        last - struck
    }

    fn work(&self, rank: &Rank) {
        support::die_with_supervisor();
        let mut builder = rank.builder();
        if self.fault == Fault::Stop {
            builder = builder.liveness_timeout(self.liveness);
        }
        let mut group = builder.blocking().connect(rank.store()).unwrap();
        // A fault that came while another rank was still connecting would end that call instead.
        support::meet(rank, "formed");
        let guilty = |fault| self.fault == fault && rank.rank() == self.victim;

        let (mut rng, mut work) = (Rng::with_seed(!self.seed), Work::new(work::LONG));
        let make = |call| {
            if call == self.call {
                println!("due");
                if guilty(Fault::Abort) {
                    abort_after(self.delay, group.abort_handle());
                }
            }
            if self.fault != Fault::Mismatch || call != self.call {
                return work.any(&mut group, &mut rng).err();
            }
            // The others make a collective call here: beside a message it would only be a wait.
            let outcome = if guilty(Fault::Mismatch) {
                println!("struck {}", now());
                let odd = group.allreduce(&mut vec![0i8; 1 << rng.u32(..18)], Op::Sum);
                Err(odd.expect_err("a call that nobody else made returned Ok"))
            } else {
                work::collective(&mut group, &mut rng, work.longest).and_then(|()| group.barrier())
            };
            Some(Failure::of(&group, outcome.expect_err("the mismatch went unnoticed")))
        };
        let failure = (0..).find_map(make).unwrap();
        println!("knew {}\n{:?}", now(), failure.error);

        let (kind, mut culprits) = match self.fault {
            Fault::Kill => (ErrorKind::Exited, vec![self.victim]),
            Fault::Stop => (ErrorKind::Frozen, vec![self.victim]),
            Fault::Abort => (ErrorKind::Aborted, vec![self.victim]),
            Fault::Mismatch if self.size == 2 => (ErrorKind::Mismatch, vec![0, 1]),
            Fault::Mismatch => (ErrorKind::Mismatch, vec![self.victim]),
        };
        // A subgroup gives the same cause, but can name only its own ranks.
        culprits.retain(|rank| failure.among.contains(rank));
        assert_eq!((failure.error.kind(), failure.culprits()), (kind, culprits));
    }
}

fn abort_after(delay: Duration, handle: AbortHandle) {
    thread::spawn(move || {
        thread::sleep(delay);
        println!("struck {}", now());
        handle.abort("chaos");
    });
}
