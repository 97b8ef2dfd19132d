//! The time from a kill until all survivors have finished their next allreduce:
//! `cargo bench --bench recovery`.

#[path = "../tests/support/mod.rs"]
mod support;

use allhands::{
    Op,
    testing::{Launcher, Rank, Ranks},
};
use clap::Parser;
use std::{num::NonZeroUsize, thread, time::Duration};

#[derive(Parser)]
struct Options {
    /// How many ranks there are before the kill
    #[arg(long, default_value_t = 8, value_parser = clap::value_parser!(u16).range(2..))]
    ranks: u16,
    /// How many kills to time on each transport. Each rank is the victim in turn
    #[arg(long, default_value = "40")]
    trials: NonZeroUsize,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let options = Options::parse();
    let size = usize::from(options.ranks);
    let results = support::TRANSPORTS.map(|transport| {
        let mut times = Vec::new();
        for trial in 0..options.trials.get() {
            Ranks::new(size).supervise(survive, |launcher| {
                times.push(time(launcher.env("ALLHANDS_TRANSPORT", transport), trial % size));
            });
        }
        (transport, times)
    });
    println!("From the kill of one of {size} ranks to the end of the survivors' next allreduce:");
    for (transport, mut times) in results {
        println!("  {transport:5} {}", support::spread(&mut times));
    }
}

fn survive(rank: Rank) {
    let mut group = rank.connect_blocking().unwrap();
    println!("ready");
    while group.allreduce(&mut [0f32; 1024], Op::Sum).is_ok() {}
    group.shrink().unwrap();
    assert_eq!(group.allreduce_one(1, Op::Sum).unwrap(), rank.size() - 1);
    println!("recovered {}", support::now());
}

fn time(launcher: &mut Launcher, victim: usize) -> u64 {
    let mut ranks = launcher.start_all();
    for rank in &mut ranks {
        rank.wait_for("ready");
    }
    thread::sleep(Duration::from_millis(20));
    let killed = support::now();
    ranks.remove(victim).kill();
    let recovered =
        ranks.iter_mut().map(|rank| rank.wait_for("recovered ").parse::<u64>().unwrap());
    recovered.max().unwrap() - killed
}
