//! Servers and workers as processes that are killed and stopped.

use std::collections::BTreeMap;
use std::env;

use allhands::ErrorKind::{Exited, Frozen, Timeout};
use allhands::testing::{Launcher, Process, Rank, Ranks};
use rustix::process::Signal;

use super::*;
use crate::support::{await_cue, cue, die_with_supervisor, signal, stop};

const WORKERS: usize = 3;
const WIDTH: usize = 4;
const VOCABULARY: u64 = 40;
const RATE: f32 = 0.1;
const STEPS: u64 = 12;
const SAVED_AT: u64 = 5;
const KILLED_AT: u64 = 8;

/// A worker's samples in one step: two ids, whose rows' dot product should be the target.
fn batch(step: u64, worker: usize) -> Vec<([u64; 2], f32)> {
    let mut random = fastrand::Rng::with_seed(step * 10 + worker as u64);
    let sample = |_| ([(); 2].map(|()| random.u64(..VOCABULARY)), random.f32());
    (0..3 + worker).map(sample).collect()
}

/// The summed gradient of the squared error, with a row for each row of `rows`.
fn gradients(batch: &[([u64; 2], f32)], rows: &[f32]) -> Vec<f32> {
    let of_sample = |((_, target), pair): (&(_, f32), &[f32])| {
        let (a, b) = pair.split_at(WIDTH);
        let error = a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>() - target;
        b.iter().chain(a).map(|other| error * other).collect::<Vec<_>>()
    };
    batch.iter().zip(rows.chunks(2 * WIDTH)).flat_map(of_sample).collect()
}

fn embeddings(worker: &Worker) -> SparseTable {
    let declared = Declaration::new("embeddings", Update::adagrad(RATE)).uniform(0.5, 1);
    worker.sparse(&declared, WIDTH).unwrap()
}

fn whole_model(table: &SparseTable, version: u64) -> Vec<f32> {
    rows(table, version, &Vec::from_iter(0..VOCABULARY))
}

/// The same training with no servers, on all the workers' samples at once.
fn train_alone() -> Vec<f32> {
    let job = Job::start(1, 1);
    let mut model = whole_model(&embeddings(&job.worker(0)), 0);
    let mut squares = vec![0.0; model.len()];
    for step in 0..STEPS {
        let batch: Vec<_> = (0..WORKERS).flat_map(|worker| batch(step, worker)).collect();
        let ids = batch.iter().flat_map(|(ids, _)| *ids);
        let places: Vec<_> = ids.flat_map(|id| (id as usize * WIDTH..).take(WIDTH)).collect();
        let rows: Vec<_> = places.iter().map(|place| model[*place]).collect();
        let mut sums = BTreeMap::<usize, f32>::new();
        for (place, slope) in places.iter().zip(gradients(&batch, &rows)) {
            *sums.entry(*place).or_default() += slope;
        }
        for (place, sum) in sums {
            let mean = sum / batch.len() as f32;
            squares[place] += mean * mean;
            model[place] -= RATE * mean / (squares[place].sqrt() + 1e-10);
        }
    }
    model
}

fn hang() -> ! {
    loop {
        std::thread::park();
    }
}

/// The first ranks are the workers, and the rest the servers.
fn train(rank: Rank) {
    let servers: usize = env::var("SERVERS").unwrap().parse().unwrap();
    let run = env::var("RUN").unwrap();
    if let Some(index) = rank.rank().checked_sub(WORKERS) {
        let builder = server(index, servers, WORKERS).checkpoints(rank.folder().join("saved"));
        let builder = if run == "restored" { builder.restore("latest") } else { builder };
        return builder.blocking().start(rank.store()).unwrap().finished().unwrap();
    }
    let worker = worker(rank.rank()).blocking().open(rank.store()).unwrap();
    let mut table = embeddings(&worker);
    println!("from {}", table.declared_at());
    for step in table.declared_at()..STEPS {
        let batch = batch(step, worker.id());
        let ids: Vec<_> = batch.iter().flat_map(|(ids, _)| *ids).collect();
        let rows = rows(&table, step, &ids);
        match (&*run, worker.id(), step) {
            ("killed", 0, SAVED_AT) => drop(worker.checkpoint("latest").unwrap()),
            ("killed", 0, KILLED_AT) => {
                println!("kill me");
                hang();
            }
            _ => {}
        }
        table.push_rows(step, &ids, &gradients(&batch, &rows), batch.len() as f32).unwrap();
    }
    println!("model {:?}", whole_model(&table, STEPS));
    worker.complete().unwrap();
}

#[test]
fn training_matches_one_process_also_across_a_kill_and_a_restore_onto_more_servers() {
    let start = |launcher: &mut Launcher, run: &str, servers: usize| -> Vec<Process> {
        launcher.env("RUN", run).env("SERVERS", servers.to_string());
        (0..WORKERS + servers).map(|rank| launcher.start(rank)).collect()
    };
    let finish = |mut processes: Vec<Process>, from: u64| -> Vec<f32> {
        processes.iter_mut().for_each(|process| assert!(process.wait().success()));
        assert_eq!(processes[1].wait_for("from "), from.to_string());
        serde_json::from_str(&processes[1].wait_for("model ")).unwrap()
    };
    Ranks::new(WORKERS + 3).supervise(train, |launcher| {
        let undisturbed = finish(start(launcher, "whole", 2), 0);
        assert_close(&undisturbed, &train_alone());

        let mut doomed = start(launcher, "killed", 2);
        doomed[0].wait_for("kill me");
        doomed.iter_mut().for_each(Process::kill);
        assert_eq!(finish(start(launcher, "restored", 3), SAVED_AT), undisturbed);
    });
}

#[test]
fn a_kill_at_any_moment_of_a_checkpoint_leaves_a_whole_one() {
    let ids = Vec::from_iter(0..500);
    let declare = |worker: &Worker| {
        let sparse = worker.sparse(&Declaration::new("rows", Update::add()), 1).unwrap();
        (worker.dense(&adder(Mode::Synchronous), LONG).unwrap(), sparse)
    };
    let save_for_ever = |rank: Rank| {
        let job =
            Job::with(2, 1, |it| it.checkpoints(rank.folder()).overwrite_checkpoints()).unwrap();
        let worker = job.worker(0);
        let (mut dense, mut sparse) = declare(&worker);
        for step in 0.. {
            dense.push(step, &[1.0; LONG], 1.0).unwrap();
            sparse.push_rows(step, &ids, &[1.0; 500], 1.0).unwrap();
            worker.checkpoint("latest").unwrap();
            println!("saved {}", step + 1);
        }
    };
    Ranks::new(1).supervise(save_for_ever, |launcher| {
        let rank = launcher.rank(0);
        for trial in 0..30 {
            let mut process = launcher.start(0);
            process.wait_for("saved ");
            std::thread::sleep(Duration::from_micros(trial * 700));
            process.kill();
            let confirmed = process.output().matches("saved ").count() as u64;

            let job =
                Job::with(1, 1, |it| it.checkpoints(rank.folder()).restore("latest")).unwrap();
            let (dense, sparse) = declare(&job.worker(0));
            let version = dense.declared_at();
            assert!((confirmed..=confirmed + 1).contains(&version), "{version} after {confirmed}");
            assert_eq!(values(&dense, version), [version as f32; LONG]);
            assert_eq!(rows(&sparse, version, &ids), [version as f32; 500]);
        }
    });
}

#[test]
fn a_killed_or_stopped_worker_fails_the_step_with_its_name() {
    let idle = |rank: Rank| {
        let worker = worker(1).blocking().open(rank.store()).unwrap();
        let _table = worker.dense(&adder(Mode::Synchronous), 1).unwrap();
        println!("ready");
        hang();
    };
    Ranks::new(1).supervise(idle, |launcher| {
        for (fault, kind) in [(Signal::KILL, Exited), (Signal::STOP, Frozen)] {
            let store = launcher.rank(0).store();
            let builder = server(0, 1, 2).liveness_timeout(Duration::from_secs(4));
            let _server = builder.blocking().start(store.clone()).unwrap();
            let survivor = worker(0).blocking().open(store).unwrap();
            let mut table = survivor.dense(&adder(Mode::Synchronous), 1).unwrap();
            let mut victim = launcher.start(0);
            victim.wait_for("ready");
            signal(&victim, fault);
            // Meanwhile the survivor is silent too, but for its heartbeats.
            let step = table.push_pull(0, &[1.0], 1.0, &mut [0.0]);
            assert_eq!(fails(step, kind, format!("pid {})", victim.id())).culprits(), [1]);
        }
    });
}

#[test]
fn a_request_to_a_stopped_server_times_out_with_its_name_and_its_retry_counts_once() {
    let serve = |rank: Rank| {
        server(0, 1, 1).blocking().start(rank.store()).unwrap().finished().unwrap();
    };
    Ranks::new(1).supervise(serve, |launcher| {
        let mut process = launcher.start(0);
        let hasty = worker(0).timeout(Duration::from_secs(1));
        let hasty = hasty.blocking().open(launcher.rank(0).store()).unwrap();
        let mut table = hasty.dense(&adder(ASYNCHRONOUS), 1).unwrap();
        signal(&process, Signal::STOP);
        // The signal may take a moment to reach the server's thread.
        let mut pushes = (0..).map(|step| (step, table.push(step, &[1.0], 1.0)));
        let (step, unanswered) = pushes.find(|(_, receipt)| receipt.is_err()).unwrap();
        fails(unanswered, Timeout, format!("pid {}): no reply", process.id()));
        signal(&process, Signal::CONT);
        table.push(step, &[1.0], 1.0).unwrap();
        assert_eq!(values(&table, 0), [step as f32 + 1.0]);
        hasty.complete().unwrap();
        assert!(process.wait().success());
    });
}

#[test]
fn a_server_that_was_stopped_for_a_while_does_not_blame_its_workers() {
    const SILENCE: Duration = Duration::from_secs(3);
    let serve = |rank: Rank| {
        let builder = server(0, 1, 1).liveness_timeout(SILENCE);
        builder.blocking().start(rank.store()).unwrap().finished().unwrap();
    };
    Ranks::new(1).supervise(serve, |launcher| {
        let process = launcher.start(0);
        let worker = worker(0).blocking().open(launcher.rank(0).store()).unwrap();
        let mut table = worker.dense(&adder(Mode::Synchronous), 1).unwrap();
        signal(&process, Signal::STOP);
        std::thread::sleep(SILENCE + SILENCE / 10);
        signal(&process, Signal::CONT);
        for step in 0..2 {
            assert_eq!(table.push(step, &[1.0], 1.0).unwrap().version, step + 1);
        }
    });
}

#[test]
fn a_job_that_is_suspended_as_a_whole_past_its_timeouts_goes_on() {
    const LIMIT: Duration = Duration::from_secs(3);
    let run = |rank: Rank| {
        die_with_supervisor();
        if rank.rank() == 2 {
            let builder = server(0, 1, 2).liveness_timeout(LIMIT).blocking();
            let server = builder.start(rank.store()).unwrap();
            // This one's worker comes only after the suspension, and the other way round.
            let idle = super::server(0, 1, 1).job("idle").timeout(LIMIT).blocking();
            let idle = idle.start(rank.store()).unwrap();
            let late = worker(0).job("late").connect_timeout(LIMIT).blocking();
            let late = late.open(rank.store()).unwrap();
            await_cue(&rank, "waiting");
            return std::thread::scope(|scope| {
                scope.spawn(|| idle.finished().unwrap());
                scope.spawn(|| late.complete().unwrap());
                println!("ready");
                server.finished().unwrap();
            });
        }
        let member = worker(rank.rank()).timeout(LIMIT).blocking().open(rank.store()).unwrap();
        let mut steps = member.dense(&adder(Mode::Synchronous), 1).unwrap();
        let declared = Declaration::new("rounds", Update::add()).mode(quorum(2, 2, LIMIT));
        let mut rounds = member.dense(&declared, 1).unwrap();
        let mut late_server = None;
        if rank.rank() == 1 {
            cue(&rank, "declared");
            await_cue(&rank, "resumed");
            late_server = Some(server(0, 1, 1).job("late").blocking().start(rank.store()).unwrap());
            worker(0).job("idle").blocking().open(rank.store()).unwrap().complete().unwrap();
        } else {
            await_cue(&rank, "declared");
            cue(&rank, "waiting");
        }
        let mut sums = [[0.0]; 2];
        std::thread::scope(|scope| {
            for (table, sum) in [&mut steps, &mut rounds].into_iter().zip(&mut sums) {
                scope.spawn(|| table.push_pull(0, &[1.0], 1.0, sum).unwrap());
            }
        });
        assert_eq!(sums, [[2.0]; 2]);
        member.complete().unwrap();
        if let Some(server) = late_server {
            server.finished().unwrap();
        }
    };
    Ranks::new(3).supervise(run, |launcher| {
        let mut processes = launcher.start_all();
        processes[2].wait_for("ready");
        // Lets the requests reach the server.
        std::thread::sleep(LIMIT / 20);
        processes.iter().for_each(stop);
        // A worker gives a silent server two seconds more.
        std::thread::sleep(LIMIT + Duration::from_millis(2100));
        // Those who wait must not take the others' lag for the end of their time.
        for process in processes.iter().rev() {
            signal(process, Signal::CONT);
            std::thread::sleep(LIMIT / 20);
        }
        cue(&launcher.rank(0), "resumed");
        processes.iter_mut().for_each(|process| assert!(process.wait().success()));
    });
}
