//! An f32 sum between two real processes, by transport and size: `cargo bench --bench allreduce`.

use allhands::{
    Op, Transport,
    blocking::Group,
    testing::{Rank, Ranks},
};
use criterion::{BenchmarkId, Criterion, Throughput};
use std::time::{Duration, Instant};

const BYTES: [usize; 6] = [8, 1 << 10, 64 << 10, 1 << 20, 16 << 20, 128 << 20];

fn main() {
    for (name, transport) in [("tcp", Transport::Tcp), ("shared memory", Transport::Auto)] {
        let join = |rank: Rank| {
            rank.builder().transport(transport).blocking().connect(rank.store()).unwrap()
        };
        Ranks::new(2).deadline(Duration::from_secs(3600)).supervise(
            |rank| follow(&mut join(rank)),
            |launcher| {
                let _follower = launcher.start(1);
                lead(name, &mut join(launcher.rank(0)));
            },
        );
    }
}

/// Rank 0 runs criterion, and tells the other rank what each sample is to be.
fn lead(name: &str, group: &mut Group) {
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();
    let mut benchmarks = criterion.benchmark_group(format!("allreduce/{name}"));
    let mut values = Vec::new();
    for bytes in BYTES {
        benchmarks.throughput(Throughput::Bytes(bytes as u64));
        benchmarks.bench_function(BenchmarkId::from_parameter(bytes), |bencher| {
            bencher.iter_custom(|calls| sample(group, &mut values, [bytes, calls as usize]));
        });
    }
    benchmarks.finish();
    sample(group, &mut values, [0, 0]);
}

fn follow(group: &mut Group) {
    let mut values = Vec::new();
    loop {
        sample(group, &mut values, [0, 0]);
        if values.is_empty() {
            return;
        }
    }
}

/// Times as many calls of as many bytes as rank 0 orders.
fn sample(group: &mut Group, values: &mut Vec<f32>, mut order: [usize; 2]) -> Duration {
    group.broadcast(&mut order, 0).unwrap();
    let [bytes, calls] = order;
    values.clear();
    values.resize(bytes / size_of::<f32>(), 1.0);
    group.barrier().unwrap();

    let began = Instant::now();
    for _ in 0..calls {
        group.allreduce(values, Op::Sum).unwrap();
    }
    let took = began.elapsed();
    // Each call doubles the values, up to infinity, which costs no more to add.
    let expected = 2f32.powi(calls.min(200) as i32);
    assert!(values.iter().all(|&sum| sum == expected), "a wrong sum");
    took
}
