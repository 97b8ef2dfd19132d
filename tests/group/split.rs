//! Groups made from groups.

use crate::harness::{
    FOUR, MIXED, Member, Placement, assert_says, assert_verdict, on_each, processes,
};
use crate::support::{kill_self, meet};
use allhands::ErrorKind;
use fastrand::Rng;
use std::{fs, thread};

#[test]
fn split_groups_by_colour_and_orders_by_key_then_rank() {
    let placements =
        [Placement::Tcp(1), Placement::Tcp(7), Placement::Shared(7), MIXED[2], MIXED[4]];
    on_each(placements, |group, rank| {
        let (me, mut rng) = (rank.rank(), Rng::with_seed(6));
        for _ in 0..4 {
            let mut wish = |_| ([0, 1, u64::MAX][rng.usize(..3)], [i64::MIN, 0, 5][rng.usize(..3)]);
            let wishes: Vec<(u64, i64)> = (0..rank.size()).map(&mut wish).collect();
            let mut expected: Vec<usize> =
                (0..rank.size()).filter(|&other| wishes[other].0 == wishes[me].0).collect();
            expected.sort_by_key(|&other| wishes[other].1);

            let mut part = group.split(wishes[me].0, wishes[me].1);
            assert_eq!(call!(part.allgather_one(me)).unwrap(), expected);
            assert_eq!(expected[part.place().0], me);
            part.assert_works();
        }
        group.assert_works();
    });
}

#[test]
fn splitting_needs_no_store() {
    on_each(FOUR, |group, rank| {
        meet(rank, "formed");
        if rank.rank() == 0 {
            fs::remove_dir_all(rank.store()).unwrap();
            fs::write(rank.store(), "no folder can be made here").unwrap();
        }
        meet(rank, "removed");
        group.duplicate().split(rank.rank() as u64 % 2, 0).assert_works();
    });
}

#[test]
fn duplicates_run_calls_side_by_side() {
    on_each(FOUR, |group, rank| {
        let mut copy = group.duplicate();
        assert_eq!(copy.place(), (rank.rank(), 4));
        thread::scope(|scope| {
            scope.spawn(|| (0..20).for_each(|_| copy.assert_works()));
            (0..200).for_each(|_| call!(group.barrier()).unwrap());
        });
    });
}

#[test]
fn a_part_outlives_its_parent() {
    processes(4, &[], |rank| {
        let mut part = Member::of(&rank).split(rank.rank() as u64 / 2, 0);
        meet(&rank, "dropped");
        part.assert_works();
    });
}

#[test]
fn a_death_reaches_every_group_of_that_rank_and_no_other() {
    processes(4, &[3], |rank| {
        let mut group = Member::of(&rank);
        let (mut copy, mut half) = (group.duplicate(), group.split(rank.rank() as u64 / 2, 0));
        meet(&rank, "split");
        if rank.rank() == 3 {
            kill_self();
        }
        assert_verdict(call!(copy.barrier()), ErrorKind::Exited, &[3]);
        assert_verdict(call!(group.barrier()), ErrorKind::Exited, &[3]);
        match rank.rank() {
            2 => drop(assert_verdict(call!(half.barrier()), ErrorKind::Exited, &[1])),
            _ => half.assert_works(),
        }
    });
}

#[test]
fn a_rank_that_goes_after_a_failure_elsewhere_is_not_blamed() {
    processes(3, &[1, 2], |rank| {
        let mut whole = Member::of(&rank);
        let mut first = whole.split(u64::from(rank.rank() == 2), 0);
        let mut second = whole.split(u64::from(rank.rank() == 0), 0);
        drop(whole);
        meet(&rank, "split");
        match rank.rank() {
            0 => assert_says(
                &assert_verdict(call!(first.barrier()), ErrorKind::Exited, &[]),
                &["outside this group"],
            ),
            1 => drop(assert_verdict(call!(second.barrier()), ErrorKind::Exited, &[1])),
            _ => {}
        }
        if rank.rank() > 0 {
            kill_self();
        }
    });
}

#[test]
fn a_shrink_frees_the_ranks_that_wait_in_a_part() {
    processes(3, &[2], |rank| {
        let mut whole = Member::of(&rank);
        let mut part = whole.split(rank.rank() as u64 / 2, 0);
        meet(&rank, "split");
        match rank.rank() {
            0 => drop(assert_verdict(call!(part.barrier()), ErrorKind::Exited, &[])),
            1 => drop(assert_verdict(call!(whole.broadcast(&mut [0], 2)), ErrorKind::Exited, &[2])),
            _ => kill_self(),
        }
        call!(whole.shrink()).unwrap();
        whole.assert_works();
    });
}
