//! A recommender, trained with Adam by three workers on two servers, each a process. A worker is
//! killed and replaced, and then a server is. The model comes out bit for bit as that of one
//! process which was left alone.
//!
//! Run it with `cargo run --release --example recommender`.

use std::ops::Range;
use std::time::Duration;
use std::{fs, thread};

use allhands::parameter_server::blocking::{Server, Worker};
use allhands::parameter_server::{Declaration, Update};
use allhands::rendezvous::MemoryStore;
use allhands::testing::{Launcher, Rank, Ranks};
use allhands::{ErrorKind, Result};

const SERVERS: usize = 2;
const WORKERS: usize = 3;
const USERS: u64 = 60;
const ITEMS: u64 = 40;
const WIDTH: usize = 8;
const BATCH: usize = 64;
const STEPS: u64 = 150;
const SAVE_EVERY: u64 = 25;

/// A user, an item, and the rating that the one gave the other.
type Sample = ([u64; 2], f32);

/// It depends on the step and the shard alone, so a step that is repeated sees the same samples.
fn batch(step: u64, shard: usize) -> impl Iterator<Item = Sample> {
    let mut random = fastrand::Rng::with_seed(step * WORKERS as u64 + shard as u64);
    let taste = |id: u64| (id % 5) as f32 / 2.0 - 1.0;
    (0..BATCH).map(move |_| {
        let [user, item] = [random.u64(..USERS), USERS + random.u64(..ITEMS)];
        ([user, item], 0.5 + taste(user) * taste(item))
    })
}

/// A rating is predicted as the bias, plus the dot product of the user's and the item's rows.
fn errors(samples: &[Sample], rows: &[f32], bias: f32) -> Vec<f32> {
    let error = |((_, rating), pair): (&Sample, &[f32])| {
        bias + pair[..WIDTH].iter().zip(&pair[WIDTH..]).map(|(a, b)| a * b).sum::<f32>() - rating
    };
    samples.iter().zip(rows.chunks(2 * WIDTH)).map(error).collect()
}

fn adam(step: u64) -> Update {
    Update::adam(0.05 * (1.0 - step as f32 / STEPS as f32))
}

/// Trains from wherever the tables are, and returns the model. `before` is told of each step.
fn train(
    worker: &Worker,
    shards: Range<usize>,
    before: impl Fn(u64) -> Result<()>,
) -> Result<Vec<f32>> {
    let declared = Declaration::new("embeddings", adam(0)).uniform(0.1, 1);
    let mut embeddings = worker.sparse(&declared, WIDTH)?;
    let mut bias = worker.dense(&Declaration::new("bias", adam(0)), 1)?;
    let mut offset = [0.0];
    for step in embeddings.declared_at()..STEPS {
        let samples: Vec<_> = shards.clone().flat_map(|shard| batch(step, shard)).collect();
        let ids: Vec<_> = samples.iter().flat_map(|(ids, _)| *ids).collect();
        let mut rows = vec![0.0; ids.len() * WIDTH];
        embeddings.pull_rows(step, &ids, &mut rows)?;
        bias.pull(step, &mut offset)?;
        before(step)?;

        let errors = errors(&samples, &rows, offset[0]);
        let mut slopes = Vec::new();
        for (error, pair) in errors.iter().zip(rows.chunks(2 * WIDTH)) {
            slopes.extend(pair[WIDTH..].iter().chain(&pair[..WIDTH]).map(|other| error * other));
        }
        // Shard by shard, as the servers add up the workers' pushes.
        let slope = [errors.chunks(BATCH).map(|shard| shard.iter().sum::<f32>()).sum()];
        embeddings.change_update(step, adam(step))?;
        bias.change_update(step, adam(step))?;
        let weight = samples.len() as f32;
        let gradients =
            vec![embeddings.gradient_rows(&ids, &slopes, weight), bias.gradient(&slope, weight)];
        worker.push_together(step, gradients)?;
    }
    let mut model = vec![0.0; (USERS + ITEMS) as usize * WIDTH];
    embeddings.read_rows(STEPS, &Vec::from_iter(0..USERS + ITEMS), &mut model)?;
    bias.pull(STEPS, &mut offset)?;
    model.extend(offset);
    Ok(model)
}

/// The same for a first start and for a replacement.
fn work(rank: &Rank) -> Result<()> {
    let worker = Worker::builder(rank.rank()).open(rank.store())?;
    let before = |step| {
        println!("step {step}.");
        // Stands for a larger model's computing.
        thread::sleep(Duration::from_millis(5));
        if worker.id() == 0 && step % SAVE_EVERY == 0 {
            worker.checkpoint_aligned("latest")?;
        }
        Ok(())
    };
    loop {
        let trained = train(&worker, worker.id()..worker.id() + 1, before).and_then(|model| {
            // However late the kills come, they are to meet a running job.
            while !rank.folder().join("enough").exists() {
                thread::sleep(Duration::from_millis(5));
            }
            worker.complete().map(|()| println!("model {model:?}"))
        });
        match trained {
            Err(error) if error.kind() == ErrorKind::Restarted => println!("told: {error}"),
            outcome => return outcome,
        }
    }
}

/// The same for a first start and for a restart.
fn serve(rank: &Rank) -> Result<()> {
    Server::builder(rank.rank() - WORKERS, SERVERS)
        .workers(WORKERS)
        .interface("127.0.0.1")
        .replacement_timeout(Duration::from_secs(60))
        .checkpoints(rank.folder().join("checkpoints"))
        .restore_if_saved("latest")
        .start(rank.store())?
        .finished()
}

fn train_alone() -> Result<Vec<f32>> {
    let store = MemoryStore::new();
    let _server = Server::builder(0, 1).workers(1).interface("127.0.0.1").start(store.clone())?;
    train(&Worker::builder(0).open(store)?, 0..WORKERS, |_| Ok(()))
}

/// The mean squared error on samples that training has not seen.
fn loss(model: &[f32]) -> f32 {
    let samples: Vec<_> = batch(STEPS, 0).collect();
    let row = |id: u64| model[id as usize * WIDTH..][..WIDTH].iter().copied();
    let rows: Vec<_> = samples.iter().flat_map(|(ids, _)| *ids).flat_map(row).collect();
    errors(&samples, &rows, model[model.len() - 1]).iter().map(|it| it * it).sum::<f32>()
        / BATCH as f32
}

/// Does what a cluster's scheduler would, and causes the faults too.
fn supervise(launcher: &mut Launcher) {
    let mut processes = launcher.start_all();
    for (step, victim, name) in [(35, 1, "worker 1"), (85, WORKERS + 1, "server 1")] {
        processes[0].wait_for(&format!("step {step}."));
        processes[victim].kill();
        processes[victim] = launcher.start(victim);
        println!("{name} was killed after step {step}, and started again");
    }
    fs::write(launcher.rank(0).folder().join("enough"), "").expect("a writable folder");
    println!("worker 0 was told: {}", processes[0].wait_for("told: "));
    processes.iter_mut().for_each(|process| assert!(process.wait().success()));

    let alone = train_alone().expect("one process can train");
    for worker in &mut processes[..WORKERS] {
        assert!(worker.wait_for("model ") == format!("{alone:?}"), "the models differ");
    }
    let (first, last) = (loss(&vec![0.0; alone.len()]), loss(&alone));
    assert!(last < first / 20.0, "the loss went from {first} to {last}");
    println!(
        "the loss fell from {first:.4} to {last:.4}, and the model equals that of one process"
    );
}

fn main() {
    let run = |rank: Rank| if rank.rank() < WORKERS { work(&rank) } else { serve(&rank) }.unwrap();
    Ranks::new(WORKERS + SERVERS).supervise(run, supervise);
}

#[test]
fn the_model_equals_that_of_one_process_though_a_worker_and_a_server_are_killed() {
    main();
}
