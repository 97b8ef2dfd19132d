//! The built-in rules beside PyTorch, and settings that change.

use std::thread;

use allhands::ErrorKind::Argument;
use allhands::parameter_server::{Rule, Step};
use serde::de::DeserializeOwned;

use super::*;

/// Part of what `pytorch/generate.py` wrote.
fn reference<T: DeserializeOwned>(key: &str) -> T {
    let all: serde_json::Value = serde_json::from_str(include_str!("pytorch/steps.json")).unwrap();
    serde_json::from_value(all[key].clone()).unwrap()
}

type AtRate = fn(f32) -> Update;

const RULES: [(&str, AtRate); 6] = [
    ("sgd", Update::sgd),
    ("momentum", |rate| Update::momentum(rate, 0.9)),
    ("adagrad", Update::adagrad),
    ("adam", Update::adam),
    ("adamw", |rate| Update::adamw(rate, 0.1)),
    ("adamw_with", |rate| Update::adamw_with(rate, 0.1, [0.8, 0.95], 1e-3)),
];

#[test]
fn twenty_steps_of_each_rule_with_a_changing_rate_match_pytorch() {
    let (first, rates): (Vec<f32>, Vec<f32>) = (reference("first"), reference("rates"));
    let (ids, gradients): (Vec<Vec<u64>>, Vec<Vec<f32>>) =
        (reference("ids"), reference("gradients"));
    let (job, all) = (Job::start(2, 1), Vec::from_iter(0..6));
    // Repeated, the dense values reach both servers.
    let (worker, long) = (job.worker(0), |values: &[f32]| values.repeat(1500));
    for (name, at_rate) in RULES {
        let names = ["dense", "sparse"].map(|kind| format!("{kind} {name}"));
        let declared = names.each_ref().map(|name| Declaration::new(name, at_rate(9.0)));
        let mut dense = worker.dense_from(&declared[0], &long(&first)).unwrap();
        let mut sparse = worker.sparse(&declared[1], 2).unwrap();
        sparse.set_rows(0, &all, &first).unwrap();
        // One table gets its rates in advance, and the other as it goes.
        (0..)
            .zip(&rates)
            .for_each(|(step, rate)| dense.change_update(step, at_rate(*rate)).unwrap());
        let mut seen = [Vec::new(), Vec::new()];
        for (step, ((rate, ids), gradient)) in (0..).zip(rates.iter().zip(&ids).zip(&gradients)) {
            let mut summed = [0.0; 12];
            let places = ids.iter().flat_map(|id| [2 * id, 2 * id + 1]);
            places.zip(gradient).for_each(|(place, slope)| summed[place as usize] += slope);
            dense.push(step, &long(&summed), 1.0).unwrap();
            sparse.change_update(step, at_rate(*rate)).unwrap();
            sparse.push_rows(step, ids, gradient, 1.0).unwrap();
            if step % 5 == 4 {
                seen[0].push(values(&dense, step + 1));
                seen[1].push(rows(&sparse, step + 1, &all));
            }
        }
        for (name, seen) in names.iter().zip(seen) {
            let expected: [Vec<f32>; 4] = reference(name);
            assert_eq!(seen.len(), expected.len());
            for (ours, theirs) in seen.iter().zip(expected) {
                let is_close = |(a, b): (&f32, &f32)| (a - b).abs() <= 1e-6;
                let close = ours.iter().zip(theirs.iter().cycle()).all(is_close);
                assert!(close, "{name}: {:?} is not {theirs:?}", &ours[..12]);
            }
        }
    }
}

/// Leaves in each row what it saw of the step.
struct Witness;

impl Rule for Witness {
    fn for_step(&self, step: Step, settings: &[f32]) -> Vec<f32> {
        vec![step.version as f32, step.count as f32, f32::from(step.is_sparse), settings[0]]
    }

    fn apply(&self, settings: &[f32], values: &mut [f32], _: &mut [f32], _: &[f32]) {
        values.copy_from_slice(settings);
    }
}

#[test]
fn a_custom_rule_sees_the_step_and_steps_of_no_weight_are_not_counted() {
    let job = Job::with(1, 1, |server| server.rule("witness", Witness)).unwrap();
    let with = |setting| Update::custom("witness", &[setting]);
    let mut table = job.worker(0).sparse(&Declaration::new("t", with(7.0)), 4).unwrap();
    table.change_update(2, with(8.0)).unwrap();
    let first = [0.0, 1.0, 1.0, 7.0];
    for (step, weight, seen) in [(0, 1.0, first), (1, 0.0, first), (2, 1.0, [2.0, 2.0, 1.0, 8.0])] {
        table.push_rows(step, &[5], &[0.0; 4], weight).unwrap();
        assert_eq!(rows(&table, step + 1, &[5]), seen);
    }
}

fn descending(mode: Mode) -> Declaration {
    Declaration::new("t", Update::sgd(1.0)).mode(mode)
}

#[test]
fn settings_change_from_their_version_on_in_every_mode() {
    for mode in [Mode::Synchronous, ASYNCHRONOUS, quorum(1, 1, PATIENCE)] {
        let job = Job::start(3, 1);
        let [mut table] = job.dense(&descending(mode), LONG);
        table.change_update(3, Update::sgd(100.0)).unwrap();
        table.change_update(1, Update::sgd(10.0)).unwrap();
        for (step, sum) in (0..).zip([-1.0, -11.0, -21.0, -121.0, -221.0]) {
            table.push(step, &[1.0; LONG], 1.0).unwrap();
            assert_eq!(values(&table, step + 1), [sum; LONG], "{mode:?}");
        }
    }
}

#[test]
fn a_change_is_refused_if_it_is_senseless_or_too_late_but_may_be_repeated() {
    let job = Job::start(3, 2);
    let [mut a, mut b] = job.dense(&descending(Mode::Synchronous), LONG);
    fails(a.change_update(0, Update::adam(0.1)), Argument, "its rule is \"sgd\"");
    fails(a.change_update(0, Update::sgd(-1.0)), Argument, "learning rate");
    fails(a.change_update(0, Update::sgd(f32::INFINITY)), Argument, "finite");
    a.change_update(0, Update::sgd(2.0)).unwrap();
    a.push(0, &[1.0; LONG], 1.0).unwrap();
    fails(a.change_update(0, Update::sgd(3.0)), Argument, "too late for version 0");
    b.change_update(0, Update::sgd(2.0)).unwrap();
    b.push(0, &[1.0; LONG], 1.0).unwrap();
    a.change_update(0, Update::sgd(2.0)).unwrap();
    fails(b.change_update(0, Update::sgd(1.0)), Argument, "the first that can change is 1");
    assert_eq!(values(&a, 1), [-2.0; LONG]);
}

#[test]
fn senseless_settings_of_the_optimisers_are_refused() {
    let job = Job::start(1, 1);
    let worker = job.worker(0);
    for update in [
        Update::momentum(0.1, -1.0),
        Update::adam(-1.0),
        Update::adamw(0.1, -1.0),
        Update::adamw_with(0.1, 0.0, [0.9, 1.0], 1e-8),
        Update::adamw_with(0.1, 0.0, [0.9, 0.9], 0.0),
    ] {
        fails(
            worker.dense(&Declaration::new("t", update), 1),
            Argument,
            "it takes a learning rate",
        );
    }
}

#[test]
fn changes_that_race_with_steps_take_effect_on_all_servers_alike() {
    for mode in [Mode::Synchronous, quorum(1, 1, PATIENCE)] {
        let job = Job::start(3, 1);
        let worker = job.worker(0);
        let [mut pusher, mut changer] =
            [(); 2].map(|()| worker.dense(&descending(mode), LONG).unwrap());
        let pushing = thread::spawn(move || {
            for step in 0..60 {
                while let Err(error) = pusher.push(step, &[1.0; LONG], 1.0) {
                    assert!(error.to_string().contains("has not finished"), "{error}");
                }
            }
        });
        let (mut rates, mut random) = ([None; 70], fastrand::Rng::with_seed(1));
        while !pushing.is_finished() {
            let from = changer.pull(0, &mut [0.0; LONG]).unwrap() + random.u64(..3);
            let rate = f32::from(random.u8(..));
            match changer.change_update(from, Update::sgd(rate)) {
                Ok(()) => rates[from as usize] = Some(rate),
                refused => drop(fails(refused, Argument, "too late")),
            }
        }
        pushing.join().unwrap();
        let mut rate = 1.0;
        let total = rates[..60].iter().fold(0.0, |total, change| {
            rate = change.unwrap_or(rate);
            total - rate
        });
        assert_eq!(values(&changer, 60), [total; LONG], "{mode:?}");
    }
}
