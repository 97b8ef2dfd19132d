//! The parameter server beside its yardsticks, on loopback: Redis for rows, and a two-rank TCP
//! allreduce for dense data. It needs `redis-server` on the path, and Linux for the memory figure.
//!
//! `cargo bench --bench parameter_server` measures. `cargo test --bench parameter_server` only
//! checks that it runs, at a hundredth of the size.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use allhands::bytemuck::{cast_slice, cast_slice_mut};
use allhands::parameter_server::blocking::SparseTable;
use allhands::parameter_server::{Declaration, Server, Update, Worker, blocking};
use allhands::rendezvous::MemoryStore;
use allhands::{Op, Transport};
use criterion::{BatchSize, Criterion, SamplingMode, criterion_group, criterion_main};

const LOOPBACK: &str = "127.0.0.1";
const WIDTH: usize = 16;

fn scaled(size: usize) -> usize {
    if env::args().any(|argument| argument == "--bench") { size } else { size / 100 }
}

fn start() -> (blocking::Server, blocking::Worker) {
    let store = MemoryStore::new();
    let server =
        Server::builder(0, 1).workers(1).interface(LOOPBACK).blocking().start(store.clone());
    (server.unwrap(), Worker::builder(0).blocking().open(store).unwrap())
}

/// Makes the rows `0..count`, and shows each batch of them to `also`.
fn fill(
    worker: &blocking::Worker,
    count: usize,
    mut also: impl FnMut(&[u64], &[f32]),
) -> SparseTable {
    let declared = Declaration::new("rows", Update::sgd(0.1)).uniform(1.0, 1);
    let (table, mut rows) = (worker.sparse(&declared, WIDTH).unwrap(), vec![0.0; 10_000 * WIDTH]);
    for start in (0..count as u64).step_by(10_000) {
        let ids = Vec::from_iter(start..start + 10_000);
        table.pull_rows(0, &ids, &mut rows).unwrap();
        also(&ids, &rows);
    }
    table
}

/// A Redis server, and a client that allocates nothing for a row, to flatter it.
struct Redis {
    process: Child,
    stream: BufReader<TcpStream>,
}

impl Redis {
    fn start() -> Self {
        let port = TcpListener::bind((LOOPBACK, 0)).unwrap().local_addr().unwrap().port();
        let mut process = Command::new("redis-server")
            .args(["--bind", LOOPBACK, "--port", &port.to_string(), "--save", ""])
            .stdout(Stdio::null())
            .spawn()
            .expect("redis-server must be on the path");
        loop {
            assert!(process.try_wait().unwrap().is_none(), "redis-server has exited");
            if let Ok(stream) = TcpStream::connect((LOOPBACK, port)) {
                stream.set_nodelay(true).unwrap();
                return Self { process, stream: BufReader::with_capacity(1 << 16, stream) };
            }
            thread::sleep(Duration::from_millis(10));
        }
    }

    /// Sends a command on `ids`, each followed by its row if there are `rows`.
    fn send(&mut self, command: &str, ids: &[u64], rows: &[f32]) -> String {
        let count = 1 + ids.len() + rows.len() / WIDTH;
        let mut request = format!("*{count}\r\n$4\r\n{command}\r\n").into_bytes();
        let mut rows = rows.chunks(WIDTH);
        for id in ids {
            request.extend(b"$8\r\n".iter().chain(&id.to_le_bytes()).chain(b"\r\n"));
            if let Some(row) = rows.next() {
                request.extend(b"$64\r\n".iter().chain(cast_slice(row)).chain(b"\r\n"));
            }
        }
        self.stream.get_mut().write_all(&request).unwrap();
        let mut line = String::new();
        self.stream.read_line(&mut line).unwrap();
        line
    }

    fn get(&mut self, ids: &[u64], rows: &mut [f32]) {
        assert_eq!(self.send("MGET", ids, &[]), format!("*{}\r\n", ids.len()));
        let mut item = [0; 5 + 64 + 2];
        for row in rows.chunks_mut(WIDTH) {
            self.stream.read_exact(&mut item).unwrap();
            cast_slice_mut(row).copy_from_slice(&item[5..69]);
        }
    }
}

impl Drop for Redis {
    fn drop(&mut self) {
        let _ = (self.process.kill(), self.process.wait());
    }
}

fn rows(criterion: &mut Criterion) {
    let (count, (_server, worker), mut redis) = (scaled(1_000_000), start(), Redis::start());
    let table =
        fill(&worker, count, |ids, rows| assert_eq!(redis.send("MSET", ids, rows), "+OK\r\n"));
    let batch = || (0..10_000).map(|_| fastrand::u64(..count as u64)).collect::<Vec<_>>();
    let (mut ours, mut theirs, ids) =
        (vec![0.0; 10_000 * WIDTH], vec![1.0; 10_000 * WIDTH], batch());
    table.pull_rows(0, &ids, &mut ours).unwrap();
    redis.get(&ids, &mut theirs);
    assert_eq!(ours, theirs);

    let mut group = criterion.benchmark_group("10000 random rows");
    group.bench_function("pull_rows", |bencher| {
        let pull = |ids: Vec<u64>| table.pull_rows(0, &ids, &mut ours).unwrap();
        bencher.iter_batched(batch, pull, BatchSize::PerIteration);
    });
    group.bench_function("Redis MGET", |bencher| {
        bencher.iter_batched(batch, |ids| redis.get(&ids, &mut theirs), BatchSize::PerIteration);
    });
}

fn dense(criterion: &mut Criterion) {
    let (length, (_server, worker)) = (scaled(4 << 20), start());
    let mut group = criterion.benchmark_group("dense 16 MiB");
    let mut table = worker.dense(&Declaration::new("dense", Update::sgd(0.1)), length).unwrap();
    let (gradient, mut values, mut version) = (vec![1.0; length], vec![0.0; length], 0);
    group.bench_function("push_pull", |bencher| {
        bencher.iter(|| {
            version = table.push_pull(version, &gradient, 1.0, &mut values).unwrap().version
        });
    });

    let store = MemoryStore::new();
    let allreduce = |store: &MemoryStore, rank: usize, calls: u64| {
        let builder = allhands::blocking::Group::builder(rank, 2).transport(Transport::Tcp);
        let mut group = builder.interface(LOOPBACK).connect(store.clone()).unwrap();
        let mut data = vec![1.0_f32; length];
        group.allreduce(&mut data, Op::Mean).unwrap();
        let began = Instant::now();
        (0..calls).for_each(|_| group.allreduce(&mut data, Op::Sum).unwrap());
        began.elapsed()
    };
    group.bench_function("TCP allreduce of two ranks", |bencher| {
        bencher.iter_custom(|calls| {
            thread::scope(|scope| {
                scope.spawn(|| allreduce(&store, 1, calls));
                allreduce(&store, 0, calls)
            })
        });
    });
}

/// One step of Adam. The time of the step alone is that of the call which ends it and carries no
/// values: a second worker's `complete`. That can be made once, so each sample has a job of its own.
fn threads(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("Adam on a dense 64 MiB");
    group.sample_size(10).sampling_mode(SamplingMode::Flat);
    group.warm_up_time(Duration::from_millis(100)).measurement_time(Duration::from_secs(1));
    let gradient = vec![1.0; scaled(16 << 20)];
    for threads in [1, 2] {
        let start = |workers| {
            let store = MemoryStore::new();
            let builder =
                Server::builder(0, 1).workers(workers).threads(threads).interface(LOOPBACK);
            let server = builder.blocking().start(store.clone()).unwrap();
            let join = |id| {
                let worker = Worker::builder(id).blocking().open(store.clone()).unwrap();
                let table = worker.dense(&Declaration::new("t", Update::adam(0.1)), gradient.len());
                (worker, table.unwrap())
            };
            let mut members = Vec::from_iter((0..workers).map(join));
            // The first step faults the state's pages in.
            members.iter_mut().for_each(|(_, table)| drop(table.push(0, &gradient, 1.0).unwrap()));
            (server, members)
        };
        let step = |_| {
            let (_server, mut members) = start(2);
            members[0].1.push(1, &gradient, 1.0).unwrap();
            let began = Instant::now();
            members[1].0.complete().unwrap();
            began.elapsed()
        };
        group.bench_function(format!("the step, threads = {threads}"), |bencher| {
            bencher.iter_custom(|steps| (0..steps).map(step).sum());
        });
        let ((_server, mut members), mut version) = (start(1), 1);
        group.bench_function(format!("the push and the step, threads = {threads}"), |bencher| {
            bencher.iter(|| version = members[0].1.push(version, &gradient, 1.0).unwrap().version);
        });
    }
}

/// It runs first, so that the process's peak is its own.
fn memory(_: &mut Criterion) {
    let bytes = |field: &str| {
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        line.trim_end_matches("kB").trim().parse::<f64>().unwrap() * 1024.0
    };
    let (count, before, (_server, worker)) = (scaled(10_000_000), bytes("VmRSS:"), start());
    fill(&worker, count, |_, _| {});
    let ratio = (bytes("VmHWM:") - before) / (count * WIDTH * 4) as f64;
    println!("{count} rows of {WIDTH} f32 take {ratio:.2} times their own bytes at the peak");
}

criterion_group!(benches, memory, rows, dense, threads);
criterion_main!(benches);
