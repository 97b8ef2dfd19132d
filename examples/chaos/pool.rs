//! Runs trials side by side, each in a process of its own, and adds up what they report.

use crate::{
    Kind, Options, network,
    support::{
        self,
        network::{Network, VARIABLE},
    },
};
use parking_lot::Mutex;
use std::{
    collections::BTreeMap,
    env,
    process::Command,
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    thread,
    time::Instant,
};

const REPORT: &str = "outcome: ";

/// Counts this trial under `name` in the summary, which also gives the spread of any times.
pub fn report(name: &str, microseconds: Option<u64>) {
    println!("{REPORT}{}", serde_json::json!([name.to_lowercase(), microseconds]));
}

#[derive(Default)]
struct Tally {
    passed: u64,
    failed: Vec<u64>,
    outcomes: BTreeMap<String, Vec<Option<u64>>>,
}

/// Returns whether all trials passed.
pub fn run(options: &Options, kind: Kind, count: u64, jobs: usize) -> bool {
    let (next, tally, began) = (AtomicU64::new(0), Mutex::<Tally>::default(), Instant::now());
    let name = format!("{kind:?}").to_lowercase();
    let work = || {
        let mut network = None;
        while (options.keep_going || tally.lock().failed.is_empty())
            && let index = next.fetch_add(1, SeqCst)
            && index < count
        {
            let seed = options.seed.wrapping_add(index);
            let liveness = options.liveness.as_millis();
            let encrypt = if options.encrypt { " --encrypt" } else { "" };
            let arguments = format!("--only {name} --seed {seed} --liveness {liveness}ms{encrypt}");
            let mut trial = Command::new(env::current_exe().unwrap());
            if kind == Kind::Network {
                let network = network.get_or_insert_with(|| Network::new(network::HOSTS));
                trial.env(VARIABLE, network.name());
            }
            let output = trial.args(arguments.split(' ')).output().expect("cannot start a trial");
            let [said, complaint] =
                [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));

            let mut tally = tally.lock();
            if output.status.success() {
                tally.add(&said);
            } else {
                eprintln!("=== Seed {seed} failed\n{said}{complaint}Repeat it with {arguments}\n");
                tally.failed.push(seed);
                // Its faults may still be in place.
                network = None;
            }
        }
    };
    thread::scope(|scope| (0..jobs).for_each(|_| drop(scope.spawn(work))));

    let Tally { passed, mut failed, outcomes } = tally.into_inner();
    println!("{passed} {name} trials passed in {:.0?}", began.elapsed());
    if outcomes.values().flatten().any(Option::is_some) {
        let liveness = options.liveness;
        println!("From the fault to the last error, with a liveness timeout of {liveness:?}:");
    }
    for (outcome, trials) in outcomes {
        let mut times: Vec<u64> = trials.iter().flatten().copied().collect();
        let spread = if times.is_empty() { String::new() } else { support::spread(&mut times) };
        println!("{}", format!("  {:5} {outcome:10} {spread}", trials.len()).trim_end());
    }
    if !failed.is_empty() {
        failed.sort_unstable();
        println!("{} failed, with the seeds {failed:?}", failed.len());
    }
    failed.is_empty()
}

impl Tally {
    fn add(&mut self, output: &str) {
        self.passed += 1;
        for report in output.lines().filter_map(|line| line.strip_prefix(REPORT)) {
            let (name, time) = serde_json::from_str(report).unwrap();
            self.outcomes.entry(name).or_default().push(time);
        }
    }
}
