//! Declarations, rows, rules, shares and limits.

use std::thread;

use allhands::ErrorKind::{Aborted, Argument, Mismatch, Timeout};
use allhands::parameter_server::{Combine, Rule};

use super::*;

#[test]
fn a_senseless_declaration_is_refused_and_leaves_the_name_free() {
    let job = Job::start(2, 1);
    let (worker, with) = (job.worker(0), |update| Declaration::new("t", update));
    fails(worker.dense(&with(Update::custom("adam", &[])), 1), Argument, "no update rule \"adam\"");
    fails(worker.dense(&with(Update::sgd(-1.0)), 1), Argument, "learning rate");
    fails(worker.dense(&with(Update::sgd(f32::NAN)), 1), Argument, "finite");
    fails(worker.dense(&with(Update::add()), usize::MAX), Argument, "max_request_bytes");
    fails(worker.sparse(&with(Update::add()), 0), Argument, "a row must have");
    fails(worker.dense(&adder(quorum(2, 1, PATIENCE)), 1), Argument, "threshold is 2");
    fails(worker.dense(&Declaration::new("", Update::add()), 1), Argument, "name");
    let mut empty = worker.dense_from(&with(Update::add()), &[]).unwrap();
    assert_eq!(empty.push_pull(0, &[], 1.0, &mut []).unwrap().version, 1);
}

#[test]
fn a_new_row_depends_on_its_seed_and_id_alone() {
    let ids: Vec<u64> = (0..500).map(|n| n << 32).chain([u64::MAX]).collect();
    let made = |servers, seed, first: &[u64]| {
        let job = Job::start(servers, 1);
        let table = job.worker(0).sparse(&adder(ASYNCHRONOUS).uniform(0.5, seed), 4).unwrap();
        rows(&table, 0, first);
        rows(&table, 0, &ids)
    };
    let values = made(1, 7, &[]);
    assert_eq!(values, made(3, 7, &[u64::MAX, 12, 0]));
    assert_ne!(values, made(1, 8, &[]));
    for quarter in [-0.5..-0.25, -0.25..0.0, 0.0..0.25, 0.25..0.5] {
        assert!((400..600).contains(&values.iter().filter(|it| quarter.contains(*it)).count()));
    }
}

#[test]
fn rows_come_in_the_order_asked_with_repeats_and_repeated_pushes_add_up() {
    for servers in [1, 3] {
        let job = Job::start(servers, 1);
        let mut table = job.worker(0).sparse(&adder(Mode::Synchronous), 2).unwrap();
        let ids: Vec<u64> = (0..50).chain([7]).collect();
        let gradients: Vec<f32> = ids.iter().flat_map(|id| [*id as f32, 1.0]).collect();
        table.push_rows(0, &ids, &gradients, 1.0).unwrap();
        let expected = [49.0, 1.0, 14.0, 2.0, 0.0, 0.0, 3.0, 1.0, 49.0, 1.0];
        assert_eq!(rows(&table, 1, &[49, 7, 1000, 3, 49]), expected);
        assert_eq!(table.pull_rows(1, &[], &mut []).unwrap(), 1);
        fails(table.pull_rows(1, &[1, 2], &mut [0.0; 3]), Argument, "3 values, but must have 4");
    }
}

#[test]
fn a_prefetch_runs_before_it_is_awaited() {
    let job = Job::with(1, 1, |server| server.max_rows(2)).unwrap();
    let mut table = job.worker(0).sparse(&adder(Mode::Synchronous), 1).unwrap();
    let next = table.prefetch(1, vec![8, 5]);
    table.push_rows(0, &[5], &[2.0], 1.0).unwrap();
    // The limit shows when row 8 has been made: only then does a pull need just two new rows.
    let (began, mut output) = (std::time::Instant::now(), [0.0; 3]);
    while !table.pull_rows(1, &[8, 1, 2], &mut output).unwrap_err().to_string().contains("2 new") {
        assert!(began.elapsed() < PATIENCE);
    }
    let pulled = next.wait().unwrap();
    assert_eq!((pulled.version, pulled.values), (1, vec![0.0, 2.0]));
}

#[test]
fn adagrad_divides_by_the_root_of_the_squares_so_far() {
    let job = Job::start(3, 1);
    let [mut table] = job.dense(&Declaration::new("t", Update::adagrad(0.5)), LONG);
    table.push(0, &[3.0; LONG], 1.0).unwrap();
    table.push(1, &[4.0; LONG], 1.0).unwrap();
    assert_close(&values(&table, 2), &[-0.5 * 3.0 / 3.0 - 0.5 * 4.0 / 5.0; LONG]);
}

#[test]
fn a_sparse_average_counts_only_the_workers_that_pushed_the_row() {
    let job = Job::start(2, 2);
    let declared = Declaration::new("t", Update::weighted_average()).constant(9.0);
    let [mut a, mut b] = [0, 1].map(|id| job.worker(id).sparse(&declared, 1).unwrap());
    a.push_rows(0, &[1, 2], &[4.0, 4.0], 1.0).unwrap();
    b.push_rows(0, &[2], &[8.0], 3.0).unwrap();
    assert_eq!(rows(&a, 1, &[1, 2, 3]), [4.0, 7.0, 9.0]);
}

#[test]
fn in_a_sparse_average_rows_for_one_id_add_up_and_their_pusher_weighs_once() {
    let job = Job::start(2, 2);
    let declared = Declaration::new("t", Update::weighted_average());
    let [mut a, mut b] = [0, 1].map(|id| job.worker(id).sparse(&declared, 1).unwrap());
    a.push_rows(0, &[1, 2, 1, 2], &[1.0, 1.0, 3.0, 3.0], 1.0).unwrap();
    b.push_rows(0, &[2], &[8.0], 3.0).unwrap();
    assert_eq!(rows(&a, 1, &[1, 2]), [4.0, (4.0 + 3.0 * 8.0) / 4.0]);

    let pushes = [(vec![1, 1, 2], vec![1.0, 2.0, 4.0]), (vec![1], vec![6.0])];
    thread::scope(|scope| {
        for (mut share, (ids, values)) in a.share(2).into_iter().zip(pushes) {
            scope.spawn(move || share.push_rows(1, ids, values).unwrap());
        }
        b.push_rows(1, &[1, 2], &[9.0, 8.0], 1.0).unwrap();
        assert_eq!(rows(&b, 2, &[1, 2]), [(3.0 + 6.0 + 9.0) / 3.0, (4.0 + 8.0) / 2.0]);
    });
}

/// SGD with momentum, which panics at a negative gradient.
struct Momentum;

impl Rule for Momentum {
    fn state_per_value(&self) -> usize {
        1
    }

    fn apply(&self, settings: &[f32], values: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        for ((value, speed), slope) in values.iter_mut().zip(state).zip(gradient) {
            assert!(*slope >= 0.0);
            *speed = settings[0] * *speed + slope;
            *value -= *speed;
        }
    }
}

#[test]
fn a_custom_rule_keeps_state_and_its_panic_fails_only_its_table() {
    let job = Job::with(1, 1, |server| server.rule("momentum", Momentum)).unwrap();
    let worker = job.worker(0);
    let declared = Declaration::new("m", Update::custom("momentum", &[0.5])).combine(Combine::Sum);
    let mut table = worker.dense(&declared, 1).unwrap();
    (0..2).for_each(|step| drop(table.push(step, &[2.0], 10.0).unwrap()));
    assert_eq!(values(&table, 2), [-5.0]);

    fails(table.push(2, &[-1.0], 1.0), Aborted, "rule panicked");
    fails(table.pull(0, &mut [0.0]), Aborted, "rule panicked");
    assert_eq!(values(&worker.dense(&adder(ASYNCHRONOUS), 1).unwrap(), 0), [0.0]);
}

#[test]
fn requests_past_a_limit_are_refused_and_change_nothing() {
    let job = Job::with(1, 1, |server| server.max_rows(3).max_request_bytes(120)).unwrap();
    let mut table = job.worker(0).sparse(&adder(Mode::Synchronous), 1).unwrap();
    fails(table.push_rows(0, &[1; 11], &[1.0; 11], 1.0), Argument, "132 bytes");
    fails(table.push_rows(0, &[1, 2, 3, 4], &[1.0; 4], 1.0), Argument, "limit of 3 rows");
    table.push_rows(0, &[7, 8, 9, 9], &[1.0; 4], 1.0).unwrap();
    assert_eq!(rows(&table, 1, &[7, 8, 9]), [1.0, 1.0, 2.0]);
}

#[test]
fn threads_send_one_push_weighted_by_their_count_and_share_one_pull() {
    let job = Job::start(1, 2);
    let [team, mut alone] = job.dense(&Declaration::new("t", Update::sgd(1.0)), 1);
    let threads = team.share(3).into_iter().zip([1.0, 2.0, 3.0]).map(|(mut share, gradient)| {
        thread::spawn(move || {
            share.push(0, vec![gradient]).unwrap();
            let pulled = share.pull(1).unwrap();
            // The others go on without the thread that leaves here.
            if gradient < 3.0 {
                share.push(1, vec![gradient]).unwrap();
            }
            pulled
        })
    });
    let threads: Vec<_> = threads.collect();
    alone.push(0, &[2.0], 1.0).unwrap();
    alone.push(1, &[6.0], 1.0).unwrap();
    let pulled: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
    assert_eq!((pulled[0].version, &pulled[0].values[..]), (1, &[-8.0 / 4.0][..]));
    assert!(pulled.iter().all(|it| std::sync::Arc::ptr_eq(it, &pulled[0])));
    assert_eq!(values(&alone, 2), [-2.0 - 9.0 / 3.0]);
}

#[test]
fn threads_that_share_a_sparse_table_each_get_their_own_rows() {
    let job = Job::start(2, 1);
    let table = job.worker(0).sparse(&Declaration::new("t", Update::sgd(1.0)), 1).unwrap();
    let threads = table.share(2).into_iter().zip([1, 2]).map(|(mut share, own)| {
        thread::spawn(move || {
            share.push_rows(0, vec![own, 9], vec![own as f32, 4.0]).unwrap();
            let pulled = share.pull_rows(1, vec![9, own]).unwrap();
            fails(share.pull_rows(own, vec![]), Mismatch, "different calls");
            pulled.values
        })
    });
    let pulled: Vec<_> = Vec::from_iter(threads).into_iter().map(|it| it.join().unwrap()).collect();
    assert_eq!(pulled, [[-4.0, -0.5], [-4.0, -1.0]]);
}

#[test]
fn a_share_that_makes_no_call_is_named() {
    let job = Job::start(1, 1);
    let hasty = job.open(worker(0).timeout(Duration::from_millis(200)));
    let mut shares = hasty.dense(&adder(ASYNCHRONOUS), 1).unwrap().share(2);
    fails(shares[0].pull(0), Timeout, "share 1 made no call");
}

#[tokio::test]
async fn a_long_table_makes_the_trip_for_a_blocking_caller_inside_a_runtime() {
    let (job, length) = (Job::start(2, 1), (4 << 20) + 3);
    let [mut table] = job.dense(&adder(Mode::Synchronous), length);
    let gradient = Vec::from_iter((0..length).map(|at| at as f32));
    let mut pulled = vec![0.0; length];
    table.push_pull(0, &gradient, 1.0, &mut pulled).unwrap();
    assert!(pulled == gradient);
}
