//! A server's threads.

use std::collections::HashSet;
use std::sync::{Arc, Barrier, Mutex};
use std::thread;

use allhands::ErrorKind::{Aborted, Setting};
use allhands::parameter_server::Rule;

use super::*;
use crate::support::eventually;

/// Enough values for several threads.
const MANY: usize = (1 << 21) + 77;

/// A rule that calls a function, and then adds.
struct Calling<F>(F);

impl<F: Fn() + Send + Sync + 'static> Rule for Calling<F> {
    fn apply(&self, _: &[f32], values: &mut [f32], _: &mut [f32], gradient: &[f32]) {
        self.0();
        values.iter_mut().zip(gradient).for_each(|(value, more)| *value += more);
    }
}

fn custom() -> Declaration {
    Declaration::new("custom", Update::custom("calling", &[]))
}

#[test]
fn a_step_that_outlasts_the_liveness_timeout_holds_up_no_other_table_and_no_heartbeat() {
    const SILENCE: Duration = Duration::from_secs(3);
    let gate = Arc::new(Barrier::new(2));
    let job = Job::with(1, 1, |server| {
        let gate = gate.clone();
        let rule = Calling(move || (0..2).for_each(|_| _ = gate.wait()));
        server.threads(1).liveness_timeout(SILENCE).rule("calling", rule)
    });
    let job = job.unwrap();
    let worker = job.worker(0);
    let mut slow = worker.dense(&custom(), 1).unwrap();
    let pushing = thread::spawn(move || slow.push(0, &[1.0], 1.0).map(|_| values(&slow, 1)));
    gate.wait();
    let mut other = worker.dense(&adder(Mode::Synchronous), 1).unwrap();
    other.push(0, &[1.0], 1.0).unwrap();
    thread::sleep(SILENCE + SILENCE / 5);
    other.push(1, &[1.0], 1.0).unwrap();
    assert_eq!(values(&other, 2), [2.0]);
    gate.wait();
    assert_eq!(pushing.join().unwrap().unwrap(), [1.0]);
}

#[test]
fn a_long_step_is_shared_by_the_threads_and_a_panic_on_any_fails_only_its_table() {
    let seen = Arc::new(Mutex::new(HashSet::new()));
    let job = Job::with(1, 1, |server| {
        let seen = seen.clone();
        let rule = Calling(move || {
            let is_second = {
                let mut seen = seen.lock().unwrap();
                seen.insert(thread::current().id()) && seen.len() == 2
            };
            assert!(!is_second);
            eventually("a second thread applies the rule", || seen.lock().unwrap().len() > 1);
        });
        server.threads(2).rule("calling", rule)
    });
    let job = job.unwrap();
    let worker = job.worker(0);
    fails(
        worker.dense(&custom(), MANY).unwrap().push(0, &vec![1.0; MANY], 1.0),
        Aborted,
        "panicked",
    );
    assert_eq!(seen.lock().unwrap().len(), 2);
    assert_eq!(values(&worker.dense(&adder(ASYNCHRONOUS), 1).unwrap(), 0), [0.0]);
}

#[test]
fn results_do_not_depend_on_the_number_of_threads() {
    const WIDTH: usize = 128;
    let train = |threads| {
        let job = Job::with(1, 2, |server| server.threads(threads)).unwrap();
        let (mut random, all) = (fastrand::Rng::with_seed(1), Vec::from_iter(0..20_000));
        let gradient = Vec::from_iter((0..MANY + 4).map(|_| random.f32() - 0.5));
        let mut tables = [0, 1].map(|id| {
            let worker = job.worker(id);
            let sparse =
                |name, update| worker.sparse(&Declaration::new(name, update), WIDTH).unwrap();
            let dense = worker.dense(&Declaration::new("dense", Update::adam(0.1)), MANY).unwrap();
            (
                dense,
                [sparse("lazy", Update::adam(0.1)), sparse("eager", Update::momentum(0.1, 0.9))],
            )
        });
        for turn in 0..4 {
            let (step, (dense, sparse)) = (turn as u64 / 2, &mut tables[turn % 2]);
            dense.push(step, &gradient[turn..][..MANY], 1.0).unwrap();
            let ids = Vec::from_iter((0..8000).map(|_| random.u64(..20_000)));
            for table in sparse {
                table.push_rows(step, &ids, &gradient[turn..][..8000 * WIDTH], 1.0).unwrap();
            }
        }
        let (dense, [lazy, eager]) = &tables[0];
        [values(dense, 2), rows(lazy, 2, &all), rows(eager, 2, &all)]
    };
    let alone = train(1);
    assert!(alone.iter().all(|table| table.iter().filter(|it| **it != 0.0).count() > MANY / 2));
    assert!(alone == train(3));
    fails(Job::with(1, 1, |server| server.threads(0)), Setting, "threads");
}
