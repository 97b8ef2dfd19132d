//! How true the straggler report is, and what it costs. Run it on an idle machine:
//! `cargo bench --bench stragglers`. Under `cargo test` it only shows that it runs.

use std::time::{Duration, Instant};

use allhands::testing::{Rank, Ranks};
use allhands::{Op::Sum, Transport, blocking};

const DELAY: Duration = Duration::from_millis(50);

fn main() {
    let full = std::env::args().any(|argument| argument == "--bench");
    let (sizes, steps, calls) =
        if full { (&[2, 5, 8][..], 60, 200_000) } else { (&[2][..], 2, 50) };
    for &size in sizes {
        for transport in [Transport::Auto, Transport::Tcp] {
            run(size, false, |rank| accuracy(&rank, transport, steps));
        }
    }
    for record in [false, true] {
        run(2, record, |rank| cost(&rank, record, calls));
    }
}

/// Runs `body` in `size` processes, and prints the line that it gives on rank 0.
fn run(size: usize, record: bool, body: impl FnOnce(Rank) -> String + Send) {
    let report = |rank| println!("{}", body(rank));
    Ranks::new(size).supervise(report, |launcher| {
        if record {
            let folder = launcher.rank(0).folder().join("calls");
            launcher.env("ALLHANDS_RECORD", folder);
        }
        let mut processes = launcher.start_all();
        processes.iter_mut().for_each(|process| assert!(process.wait().success()));
        print!("{}", processes[0].output());
    });
}

/// The gap that is reported for a known delay, and the verdict on a job without one.
fn accuracy(rank: &Rank, transport: Transport, steps: usize) -> String {
    let builder = rank.builder().transport(transport).stragglers(true);
    let (mut group, size) = (builder.blocking().connect(rank.store()).unwrap(), rank.size());
    let lines = [8, 1 << 20].map(|bytes| {
        let mut values = vec![0_f32; bytes / 4];
        let [delayed, balanced] = [rank.rank() == size - 1, false].map(|late| {
            group.reset_stragglers().unwrap();
            for _ in 0..steps {
                std::thread::sleep(Duration::from_millis(5) + DELAY * late.into());
                group.allreduce(&mut values, Sum).unwrap();
            }
            group.stragglers().unwrap()
        });
        let gap = delayed.arrivals[0].ranks[0].gaps.to_first;
        let error = 100.0 * (gap.div_duration_f64(DELAY) - 1.0);
        format!(
            "{size} ranks, {transport:?}, {bytes:>7} B: {DELAY:?} on rank {} names {:?} with a gap \
             of {gap:.1?} ({error:+.1}%); balanced names {:?} (to first {:.1?})",
            size - 1,
            delayed.slowest(),
            balanced.slowest(),
            balanced.arrivals[0].gaps.to_first,
        )
    });
    lines.join("\n")
}

/// The time of an 8-byte allreduce with the tally off and on, exchanges included.
fn cost(rank: &Rank, record: bool, calls: u32) -> String {
    let join = |on: bool| {
        rank.builder().job(on.to_string()).stragglers(on).blocking().connect(rank.store())
    };
    let mut groups = [false, true].map(|on| join(on).unwrap());
    // Taking turns spreads any disturbance over both.
    let rounds = Vec::from_iter((0..11).map(|_| groups.each_mut().map(|group| time(group, calls))));
    let [off, on] = [0, 1].map(|which| {
        let mut times = Vec::from_iter(rounds.iter().map(|round| round[which]));
        times.sort();
        times[times.len() / 2].as_nanos()
    });
    let files = if record { "with" } else { "without" };
    format!("2 ranks, 8 B, {files} files: {off} ns a call with the tally off, {on} ns with it on")
}

fn time(group: &mut blocking::Group, calls: u32) -> Duration {
    group.barrier().unwrap();
    let start = Instant::now();
    for _ in 0..calls {
        std::hint::black_box(group.label("step").allreduce_one(1_u64, Sum).unwrap());
    }
    start.elapsed() / calls
}
