//! One fault at a random moment, which every survivor must lay at the same door.

use crate::support::{self, TRANSPORTS, now};
use allhands::{
    ErrorKind, Op, Result,
    blocking::Group,
    testing::{Launcher, Rank, Ranks},
};
use fastrand::Rng;
use std::{thread, time::Duration};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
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
    pub fault: Fault,
    victim: usize,
    /// When the fault strikes. A mismatch comes at a call instead.
    delay: Duration,
    call: u64,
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
            delay: Duration::from_micros(rng.u64(..20_000)),
            call: rng.u64(..20),
            liveness,
        }
    }

    /// Returns the microseconds until the last survivor knew.
    pub fn run(&self) -> Option<u64> {
        let mut took = None;
        let options = format!("--seed {} --trials 1 --elastic-trials 0", self.seed);
        Ranks::new(self.size).deadline(crate::HANG + self.liveness * 4).supervise(
            |rank| self.work(&rank),
            |launcher| crate::explaining(&options, self, || took = Some(self.judge(launcher))),
        );
        took
    }

    fn judge(&self, launcher: &mut Launcher) -> u64 {
        let mut ranks = launcher.env("ALLHANDS_TRANSPORT", self.transport).start_all();
        for rank in &mut ranks {
            rank.wait_for("ready");
        }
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
        println!("ready");
        let guilty = |fault| self.fault == fault && rank.rank() == self.victim;
        if guilty(Fault::Abort) {
            let (handle, delay) = (group.abort_handle(), self.delay);
            thread::spawn(move || {
                thread::sleep(delay);
                println!("struck {}", now());
                handle.abort("chaos");
            });
        }

        let mut rng = Rng::with_seed(!self.seed);
        let make = |call| {
            if guilty(Fault::Mismatch) && call == self.call {
                println!("struck {}", now());
                let odd = group.allreduce(&mut vec![0i8; 1 << rng.u32(..18)], Op::Sum);
                return Some(odd.expect_err("a call that nobody else made returned Ok"));
            }
            checked_call(&mut group, &mut rng).err()
        };
        let error = (0..).find_map(make).unwrap();
        println!("knew {}\n{error}", now());

        let (kind, culprits) = match self.fault {
            Fault::Kill => (ErrorKind::Exited, vec![self.victim]),
            Fault::Stop => (ErrorKind::Frozen, vec![self.victim]),
            Fault::Abort => (ErrorKind::Aborted, vec![self.victim]),
            Fault::Mismatch if self.size == 2 => (ErrorKind::Mismatch, vec![0, 1]),
            Fault::Mismatch => (ErrorKind::Mismatch, vec![self.victim]),
        };
        assert_eq!((error.kind(), error.culprits()), (kind, &culprits[..]));
    }
}

/// Makes a random call, and panics if it returns a wrong result. All ranks need the same `rng`.
pub fn checked_call(group: &mut Group, rng: &mut Rng) -> Result<()> {
    let (me, size) = (group.rank(), group.size());
    let length = [1, 100, 3_000, 40_000][rng.usize(..4)];
    let (salt, root) = (rng.usize(..1 << 20), rng.usize(..size));
    let input = |rank: usize| (0..length).map(move |index| (rank + 1) * (salt + index));
    let sums = input(size * (size + 1) / 2 - 1);
    let mut values: Vec<usize> = input(me).collect();

    let right = match rng.u8(..8) {
        0 => group.barrier().map(|()| true),
        1 => group.broadcast(&mut values, root).map(|()| input(root).eq(values)),
        2 => group.reduce(&mut values, Op::Sum, root).map(|()| me != root || sums.eq(values)),
        3 => {
            let expected = (0..size).flat_map(|rank| input(rank).take(length / (rank + 1)));
            group.allgatherv(&values[..length / (me + 1)]).map(|all| expected.eq(all.into_vec()))
        }
        4 => {
            let (each, mut got) = (length / size, vec![0; length / size * size]);
            let expected = (0..size).flat_map(|rank| input(rank).skip(me * each).take(each));
            group.alltoall(&values[..got.len()], &mut got).map(|()| expected.eq(got))
        }
        _ => group.allreduce(&mut values, Op::Sum).map(|()| sums.eq(values)),
    };
    assert!(right?, "{} returned a wrong result", group.describe_last());
    Ok(())
}
