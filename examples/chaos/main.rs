//! Seeded trials of real processes that are killed, stopped, aborted or made to disagree.
//!
//! ```sh
//! cargo run --release --example chaos -- --trials 1000 --elastic-trials 500
//! ```
//!
//! The run ends at the first hang, wrong result, wrong blame or disagreement about who is in the
//! group, with each rank's output and the options that repeat the trial. It needs Linux.

mod blame;
mod regroup;
#[path = "../../tests/support/mod.rs"]
mod support;

use clap::Parser;
use std::{collections::BTreeMap, time::Duration};

/// Injects faults into jobs of 2 to 16 processes on loopback, and checks what the survivors say.
#[derive(Parser)]
struct Options {
    /// Trials with one fault, in which every survivor must name the culprit
    #[arg(long, default_value_t = 100)]
    trials: u64,
    /// Trials in which the group shrinks and grows, with a second fault during recovery
    #[arg(long, default_value_t = 50)]
    elastic_trials: u64,
    /// The first trial's seed. Each later trial takes the next number
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The liveness timeout of the trials that stop a rank. Raise it on a busy machine
    #[arg(long, default_value = "500ms", value_parser = humantime::parse_duration)]
    liveness: Duration,
}

/// Longer than any sound trial takes, so that reaching it means a hang.
const HANG: Duration = Duration::from_secs(60);

fn main() {
    let Options { trials, elastic_trials, seed, liveness } = Options::parse();
    let seeds = |count| (0..count).map(move |trial| seed.wrapping_add(trial));

    // Each rank runs this program again and passes over the trials before its own, so nothing
    // else may happen until all are over.
    let mut times: BTreeMap<_, Vec<u64>> = BTreeMap::new();
    for seed in seeds(trials) {
        let trial = blame::Trial::new(seed, liveness);
        times.entry(trial.fault).or_default().extend(trial.run());
    }
    for seed in seeds(elastic_trials) {
        regroup::Trial::new(seed, liveness).run();
    }

    println!("{trials} trials: no hang, no wrong result, no innocent rank named");
    if trials > 0 {
        println!(
            "From the fault to the last survivor's error, with a liveness timeout of {liveness:?}:"
        );
    }
    for (fault, mut times) in times {
        let name = format!("{fault:?}").to_lowercase();
        println!("  {name:8} {:5} trials   {}", times.len(), support::spread(&mut times));
    }
    println!("{elastic_trials} elastic trials: no hang, no disagreement about the members");
}

/// Runs a supervisor, and if it fails says how to repeat the trial.
fn explaining(options: &str, plan: &impl std::fmt::Debug, supervisor: impl FnOnce()) {
    if let Err(panic) = std::panic::catch_unwind(std::panic::AssertUnwindSafe(supervisor)) {
        eprintln!("{plan:?}\nRepeat it with {options}");
        std::panic::resume_unwind(panic);
    }
}
