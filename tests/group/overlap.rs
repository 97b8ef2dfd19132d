//! Allreduces that run while the caller does something else.

use crate::harness::{FOUR, Member, assert_verdict, drive, failure, on_each, processes};
use crate::support::{await_cue, cue, kill_self, meet};
use allhands::{ErrorKind, Op};
use std::thread;

#[test]
fn started_calls_run_in_order_beside_ordinary_ones() {
    on_each(FOUR, |group, rank| {
        let mut start = |index: usize| {
            call!(group.start_allreduce(vec![index + rank.rank(); index * 9_000], Op::Sum))
        };
        let pending: Vec<_> = (0..8).map(|index| start(index).unwrap()).collect();
        group.assert_works();
        for (index, pending) in pending.into_iter().enumerate().rev() {
            let sums = match index % 3 {
                0 => pending.wait(),
                1 => drive(pending),
                _ => thread::spawn(|| pending.wait()).join().unwrap(),
            };
            assert!(sums.unwrap() == vec![4 * index + 6; index * 9_000]);
        }
    });
}

#[test]
fn a_started_call_makes_progress_without_its_caller_and_returns_the_same_buffer() {
    on_each(FOUR, |group, rank| {
        let values = vec![1u32; 4 << 20];
        let address = values.as_ptr();
        let pending = call!(group.start_allreduce(values, Op::Sum)).unwrap();
        if rank.rank() > 0 {
            await_cue(rank, "rank 0 has its result");
        }
        let sums = pending.wait().unwrap();
        cue(rank, "rank 0 has its result");
        assert!(sums.as_ptr() == address && sums.iter().all(|&sum| sum == 4));
    });
}

#[test]
fn a_dropped_handle_does_not_strand_the_other_ranks() {
    on_each(FOUR, |group, rank| {
        let first = call!(group.start_allreduce(vec![1u8; 1 << 20], Op::Sum)).unwrap();
        match rank.rank() {
            0 => drop(first),
            _ => assert!(first.wait().unwrap() == vec![4; 1 << 20]),
        }
        assert_eq!(call!(group.start_allreduce(vec![2], Op::Sum)).unwrap().wait().unwrap(), [8]);
    });
}

#[test]
fn a_senseless_operation_is_refused_and_later_calls_work() {
    on_each(FOUR, |group, _| {
        let result = call!(group.start_allreduce(vec![1f32], Op::Xor));
        assert_eq!(failure(result.and_then(|pending| pending.wait())).kind(), ErrorKind::Argument);
        assert_eq!(call!(group.start_allreduce(vec![2], Op::Sum)).unwrap().wait().unwrap(), [8]);
    });
}

#[test]
fn a_death_fails_every_started_call_and_they_work_again_after_a_shrink() {
    processes(3, &[1], |rank| {
        let mut group = Member::of(&rank);
        call!(group.start_allreduce(vec![1], Op::Sum)).unwrap().wait().unwrap();
        meet(&rank, "warm");
        if rank.rank() == 1 {
            kill_self();
        }
        for started in [(); 3].map(|()| call!(group.start_allreduce(vec![1], Op::Sum))) {
            assert_verdict(started.and_then(|pending| pending.wait()), ErrorKind::Exited, &[1]);
        }
        call!(group.shrink()).unwrap();
        assert_eq!(call!(group.start_allreduce(vec![1], Op::Sum)).unwrap().wait().unwrap(), [2]);
    });
}
