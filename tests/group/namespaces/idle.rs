//! A firewall forgets connections that carry nothing, while the ranks compute.

use super::{LONG, across, exchange};
use crate::harness::Member;
use allhands::Op;
use std::{thread, time::Duration};

/// Runs the work that `prepare` gives, computes for longer than the firewall remembers, and runs
/// it again.
fn outlasts_the_firewall<W: FnMut(&mut Member)>(prepare: impl Fn(&mut Member) -> W + Sync) {
    across(&[0, 1, 2]).liveness(3).run_unformed(|scene| {
        scene.change(|network| network.forget_idle_connections(3));
        let group = scene.connect(scene.builder());
        let mut work = prepare(group);
        work(group);
        thread::sleep(Duration::from_secs(5));
        scene.bounded(1, || work(group));
        scene.meet();
    });
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn links_for_calls_are_kept_alive() {
    outlasts_the_firewall(|_| |group| exchange(group, LONG).unwrap());
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn links_for_messages_are_kept_alive() {
    outlasts_the_firewall(|_| {
        |group| {
            let (rank, size) = group.place();
            let (to, from) = ((rank + 1) % size, (rank + size - 1) % size);
            assert_eq!(call!(group.send_recv(&[rank], to, from, 7)).unwrap(), [from]);
        }
    });
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn links_of_derived_groups_and_started_calls_are_kept_alive() {
    outlasts_the_firewall(|group| {
        let mut derived = group.duplicate();
        move |group| {
            let started = call!(group.start_allreduce(vec![1; 1000], Op::Sum)).unwrap();
            exchange(&mut derived, LONG).unwrap();
            assert_eq!(started.wait().unwrap(), [3; 1000]);
        }
    });
}
