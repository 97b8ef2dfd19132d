//! Runs the algorithms for thousands of ranks in one thread, and counts what each rank does.
//!
//! The algorithms are the real ones: their source is compiled a second time, over steps that move
//! bytes through memory.

#[allow(clippy::duplicate_mod, dead_code, unused_imports)]
#[path = "../algorithms/mod.rs"]
mod algorithms;
mod progress;
mod tests;

use crate::topology::Topology;
use progress::{Counts, Engine, Steps, World};
use std::{
    cell::RefCell,
    task::{Context, Poll, Waker},
};

/// `hosts` has each rank's host.
fn topology(hosts: impl IntoIterator<Item = usize>) -> Topology {
    let mut firsts = std::collections::HashMap::new();
    let lowest = |(rank, host)| *firsts.entry(host).or_insert(rank);
    Topology::of_hosts(&Vec::from_iter(hosts.into_iter().enumerate().map(lowest)))
}

/// Runs `call` on every rank, over links that hold so many bytes. Ranks take turns in a random order.
fn run(topology: &Topology, capacity: usize, call: impl AsyncFn(&mut Steps<'_>)) -> Vec<Counts> {
    run_on(0..topology.all.size(), topology, World::new(Some(capacity)), call)
}

/// Runs `call` on one rank, whose every transfer ends at once and carries nothing. That counts a call
/// whose buffers would not fit in memory on all ranks.
fn run_alone(rank: usize, topology: &Topology, call: impl AsyncFn(&mut Steps<'_>)) -> Counts {
    run_on([rank], topology, World::new(None), call).remove(0)
}

fn run_on(
    ranks: impl IntoIterator<Item = usize>,
    topology: &Topology,
    world: std::rc::Rc<RefCell<World>>,
    call: impl AsyncFn(&mut Steps<'_>),
) -> Vec<Counts> {
    let start = |rank| {
        let (topology, world, call) = (topology.clone().seen_from(rank), world.clone(), &call);
        Box::pin(async move {
            let mut engine = Engine::new(world, &topology);
            call(&mut Steps::new(&mut engine, &topology, None, &mut [])).await;
            (rank, engine.counts)
        })
    };
    let (mut running, mut finished) = (Vec::from_iter(ranks.into_iter().map(start)), Vec::new());
    let mut random = fastrand::Rng::with_seed(running.len() as u64);
    while !running.is_empty() {
        random.shuffle(&mut running);
        let before = (running.len(), world.borrow().events);
        running.retain_mut(|rank| {
            match rank.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(counts) => {
                    finished.push(counts);
                    false
                }
                Poll::Pending => true,
            }
        });
        assert_ne!(before, (running.len(), world.borrow().events), "the ranks wait for each other");
    }
    assert!(world.borrow().is_drained(), "something was sent and never received");
    finished.sort_by_key(|(rank, _)| *rank);
    finished.into_iter().map(|(_, counts)| counts).collect()
}
