//! Servers and workers that run out of memory or disk, as processes with limits.

use std::fs;

use allhands::ErrorKind::System;
use allhands::testing::{Process, Rank, Ranks, block_on};
use futures_util::FutureExt;
use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, prlimit};

use super::*;
use crate::checkpoints::files;
use crate::support::{memory, signal, stop};

/// Values in 128 MiB, which is more than any spare space that the allocator keeps.
const HUGE: usize = 32 << 20;

fn limit(process: u32, resource: Resource, current: Option<usize>) {
    let maximum = getrlimit(resource).maximum;
    let limit = Rlimit { current: current.map(|it| it as u64).or(maximum), maximum };
    prlimit(Pid::from_raw(process as i32), resource, limit).unwrap();
}

/// Lets a process take 32 MiB more than it has.
fn starve(process: u32) {
    let used = memory(&format!("/proc/{process}/status"), "VmData");
    limit(process, Resource::Data, Some(used + (32 << 20)));
}

fn serve(rank: Rank) {
    let builder = server(rank.rank(), rank.size(), 1).checkpoints(rank.folder().join("saved"));
    builder.blocking().start(rank.store()).unwrap().finished().unwrap();
}

fn with_servers(count: usize, test: impl FnOnce(&Worker, &[Process], Rank)) {
    Ranks::new(count).supervise(serve, |launcher| {
        let (mut servers, rank) = (launcher.start_all(), launcher.rank(0));
        let worker = worker(0).blocking().open(rank.store()).unwrap();
        test(&worker, &servers, rank);
        worker.complete().unwrap();
        servers.iter_mut().for_each(|server| assert!(server.wait().success()));
    });
}

fn named(name: &str) -> Declaration {
    Declaration::new(name, Update::add())
}

#[test]
fn a_server_with_no_memory_refuses_and_goes_on() {
    with_servers(2, |worker, servers, _| {
        let mut dense = worker.dense(&named("dense"), HUGE).unwrap();
        let mut wide = worker.sparse(&named("wide"), 1 << 14).unwrap();
        let (mut buffer, ids) = (vec![5.0; HUGE], Vec::from_iter(0..HUGE as u64 >> 14));
        starve(servers[1].id());
        fails(worker.dense(&named("another"), 2 * HUGE), System, "no memory");
        fails(dense.push(0, &buffer, 1.0), System, "server 1");
        fails(wide.push_rows(0, &ids, &buffer, 1.0), System, "no memory");
        fails(wide.pull_rows(0, &ids, &mut buffer), System, "no memory");
        // These requests fit, and the rows pile up.
        let mut pulls = (0..10_000).map(|id| wide.pull_rows(0, &[id], &mut buffer[..1 << 14]));
        fails(pulls.find(Result::is_err).unwrap(), System, "no memory");

        limit(servers[1].id(), Resource::Data, None);
        buffer.fill(1.0);
        wide.push_rows(0, &ids[..8], &buffer[..8 << 14], 1.0).unwrap();
        assert!(rows(&wide, 1, &ids[..8]) == buffer[..8 << 14]);
        dense.push(0, &buffer, 1.0).unwrap();
        assert!(values(&dense, 1) == buffer);
    });
}

#[test]
fn a_step_with_no_memory_to_copy_what_a_reply_is_using_is_applied_once_there_is() {
    Ranks::new(1).supervise(serve, |launcher| {
        let process = launcher.start(0);
        let worker = worker(0).open(launcher.rank(0).store()).unwrap();
        let mut buffer = vec![1.0; HUGE];
        block_on(async {
            let mut table = worker.dense(&named("t"), HUGE).await.unwrap();
            let reader = worker.dense(&named("t"), HUGE).await.unwrap();
            // This leaves the server a spare buffer for the next push, and a connection to use.
            table.push(0, &buffer, 1.0).await.unwrap();
            let mut unread = vec![0.0; HUGE];
            let mut stuck = Box::pin(reader.pull(1, &mut unread));
            // A running server could keep ahead of the reader, and the whole reply come in one poll.
            stop(&process);
            assert!(stuck.as_mut().now_or_never().is_none());
            signal(&process, Signal::CONT);
            // A server takes requests in turn, so this one's reply comes after that one has begun.
            worker.dense(&named("t"), HUGE).await.unwrap();
            starve(process.id());
            table.push(1, &buffer, 1.0).await.unwrap();
            fails(table.pull(2, &mut buffer).await, System, "a step must copy");

            assert_eq!(stuck.await.unwrap(), 1);
            assert!(unread.iter().all(|value| *value == 1.0));
            assert_eq!(table.pull(2, &mut buffer).await.unwrap(), 2);
            assert!(buffer.iter().all(|value| *value == 2.0));
        });
    });
}

#[test]
fn a_worker_with_no_memory_for_a_pull_gets_an_error() {
    Ranks::new(1).processes(|_| {
        let job = Job::start(2, 1);
        let worker = job.worker(0);
        let dense = worker.dense(&named("dense"), HUGE).unwrap();
        let mut wide = worker.sparse(&named("wide"), 1 << 14).unwrap();
        let (mut buffer, ids) = (vec![0.0; HUGE], Vec::from_iter(0..HUGE as u64 >> 14));
        starve(std::process::id());
        let here = "failed: no memory";
        fails(wide.prefetch(0, ids.clone()).wait(), System, here);
        fails(wide.pull_rows(0, &ids, &mut buffer), System, here);
        fails(dense.share(1)[0].pull(0), System, here);
        fails(wide.push_rows(0, &ids, &buffer, 1.0), System, here);
        assert_eq!(rows(&wide, 0, &[1]), [0.0; 1 << 14]);
    });
}

#[test]
fn a_checkpoint_that_does_not_fit_the_memory_is_not_called_damaged() {
    let restore = |rank: Rank| {
        starve(std::process::id());
        let builder = server(0, 1, 1).checkpoints(rank.folder()).restore("a");
        fails(builder.blocking().start(MemoryStore::new()), System, "no memory");
    };
    Ranks::new(1).supervise(restore, |launcher| {
        let job = Job::with(1, 1, |it| it.checkpoints(launcher.rank(0).folder())).unwrap();
        let worker = job.worker(0);
        rows(&worker.sparse(&named("wide"), 1 << 14).unwrap(), 0, &Vec::from_iter(0..640));
        worker.checkpoint("a").unwrap();
        assert!(launcher.start(0).wait().success());
    });
}

#[test]
fn saves_that_find_the_disk_full_leave_nothing_behind_and_keep_the_last_checkpoint() {
    with_servers(2, |worker, servers, rank| {
        let saved = rank.folder().join("saved");
        let mut table = worker.dense(&named("t"), LONG).unwrap();
        worker.checkpoint("a").unwrap();
        let before = files(&saved);
        let of_a_killed_save = saved.join("a/data-0123456789abcdef");
        fs::create_dir(&of_a_killed_save).unwrap();
        fs::write(of_a_killed_save.join("0-0.safetensors"), "half").unwrap();

        table.push(0, &[1.0; LONG], 1.0).unwrap();
        limit(servers[1].id(), Resource::Fsize, Some(10_000));
        for name in ["a", "a", "b"] {
            fails(worker.checkpoint(name), System, "cannot write");
            assert_eq!(files(&saved), before);
        }
        limit(servers[1].id(), Resource::Fsize, None);
        assert_eq!(worker.checkpoint("a").unwrap().version("t"), Some(1));
    });
}

#[test]
fn a_stream_of_ever_new_ids_ten_times_what_expiry_keeps_runs_in_flat_memory() {
    const EXPIRY: u64 = 20;
    const BATCH: u64 = 2000;
    const WIDTH: usize = 64;
    with_servers(1, |worker, servers, _| {
        let mut table = worker.sparse(&named("t").expire_after(EXPIRY), WIDTH).unwrap();
        let gradients = vec![1.0; BATCH as usize * WIDTH];
        let mut peak_after = |steps: std::ops::Range<u64>| {
            for step in steps {
                let ids = Vec::from_iter(step * BATCH..(step + 1) * BATCH);
                table.push_rows(step, &ids, &gradients, 1.0).unwrap();
            }
            memory(&format!("/proc/{}/status", servers[0].id()), "VmHWM")
        };
        let (early, late) = (peak_after(0..2 * EXPIRY), peak_after(2 * EXPIRY..12 * EXPIRY));
        let kept = EXPIRY as usize * size_of_val(&gradients[..]);
        assert!(late - early < kept / 4, "it grew from {early} to {late}");
        assert_eq!(listed(&table, 0), Vec::from_iter(11 * EXPIRY * BATCH..12 * EXPIRY * BATCH));
    });
}
