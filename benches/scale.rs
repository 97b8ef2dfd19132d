//! What a group costs as it gets larger, and while it does nothing: `cargo bench --bench scale`.

#[path = "../tests/support/mod.rs"]
mod support;

use allhands::{
    Op::{Max, Min, Sum},
    Result,
    blocking::Group,
    testing::{Rank, Ranks},
};
use clap::Parser;
use std::{
    fs::File,
    thread,
    time::{Duration, Instant},
};
use support::{TRANSPORTS, memory, now, processor_time};

#[derive(Parser)]
struct Options {
    /// The group sizes to start
    #[arg(long, value_delimiter = ',', default_value = "16,32,64,128,256,512")]
    ranks: Vec<usize>,
    /// The size of the idle group
    #[arg(long, default_value_t = 64)]
    idle_ranks: usize,
    /// How long it stays idle, which should be many heartbeats
    #[arg(long, default_value = "20s", value_parser = humantime::parse_duration)]
    idle_for: Duration,
    /// Passed by cargo
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let options = Options::parse();
    for transport in TRANSPORTS {
        for &size in &options.ranks {
            report(transport, size, start_up);
        }
        report(transport, options.idle_ranks, |rank| {
            idle(&mut rank.connect_blocking()?, options.idle_for)
        });
        report(transport, 2, |rank| wait(&mut rank.connect_blocking()?));
    }
}

/// Runs a job, and prints what its rank 0 measured.
fn report(transport: &str, size: usize, measure: impl FnOnce(&Rank) -> Result<String> + Send) {
    let body = |rank: Rank| {
        support::limit_descriptors(None);
        println!("waiting");
        // The lock is a starting gun that hundreds of processes can wait for without polling.
        File::open(rank.folder()).unwrap().lock_shared().unwrap();
        println!("result {}", measure(&rank).unwrap());
    };
    Ranks::new(size).deadline(Duration::from_secs(1200)).supervise(body, |launcher| {
        let gun = File::open(launcher.rank(0).folder()).unwrap();
        gun.lock().unwrap();
        let mut ranks = launcher.env("ALLHANDS_TRANSPORT", transport).start_all();
        for rank in &mut ranks {
            rank.wait_for("waiting");
        }
        drop(gun);
        println!("{transport:5}{size:4} ranks   {}", ranks[0].wait_for("result "));
        assert!(ranks.iter_mut().all(|rank| rank.wait().success()));
    });
}

/// Memory is the proportional set size, which shares out shared pages. It leaves out the kernel's.
fn start_up(rank: &Rank) -> Result<String> {
    let held = || [support::descriptors("self").len(), memory("/proc/self/smaps_rollup", "Pss")];
    let (before, began) = (held(), now());
    let mut group = rank.connect_blocking()?;
    let took = group.allreduce_one(now(), Max)? - group.allreduce_one(began, Min)?;

    let mut values = vec![1u32; 1 << 18];
    group.allreduce(&mut values, Sum)?;
    assert!(values.into_iter().all(|sum| sum as usize == rank.size()), "a wrong sum");
    let after = held();
    let descriptors = group.allreduce_one(after[0] - before[0], Max)?;
    let bytes = group.allreduce_one(after[1].saturating_sub(before[1]), Sum)? / rank.size();
    Ok(format!(
        "formed in {:8.1} ms   {descriptors:5} descriptors at most   {:5.1} MiB a rank after a 1 MiB allreduce",
        took as f64 / 1e3,
        bytes as f64 / f64::from(1 << 20),
    ))
}

/// The percentage of a core that this process uses during `work`.
fn load(work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let (used, began) = (processor_time(), Instant::now());
    work()?;
    Ok(100.0 * processor_time().saturating_sub(used).div_duration_f64(began.elapsed()))
}

fn idle(group: &mut Group, period: Duration) -> Result<String> {
    group.barrier()?;
    let mine = load(|| {
        thread::sleep(period);
        Ok(())
    })?;
    Ok(format!("idle: {:.2}% of one core in all", group.allreduce_one(mine, Sum)?))
}

fn wait(group: &mut Group) -> Result<String> {
    group.barrier()?;
    thread::sleep(Duration::from_secs(group.rank() as u64));
    Ok(format!("waiting for a second: {:.2}% of a core", load(|| group.barrier())?))
}
