//! Bad arguments are refused before any I/O.

use crate::harness::{Member, Placement, assert_says, drive, failure, on_each};
use allhands::{ErrorKind, Op, testing::Ranks};
use serde_json::{Value, json};
use std::{thread, time::Duration};

#[test]
fn a_bad_argument_on_one_rank_is_refused_and_the_group_goes_on() {
    on_each([Placement::Tcp(3), Placement::Shared(3)], |group, rank| {
        if rank.rank() == 0 {
            let (three, four, huge) = ([0u32; 3], [0u32; 4], [usize::MAX, 2, 2]);
            let refusals = [
                call!(group.allreduce(&mut [1i32], Op::Mean)),
                call!(group.allreduce(&mut [1f32], Op::Xor)),
                call!(group.allreduce(&mut [true], Op::Mean)),
                call!(group.allreduce_into(&three, &mut [0; 4], Op::Sum)),
                call!(group.reduce(&mut [1u8], Op::Sum, 3)),
                call!(group.reduce_scatter(&four, &mut [0], Op::Sum)),
                call!(group.reduce_scatterv(&three, &mut [0], &[1, 1], Op::Sum)),
                call!(group.broadcast(&mut [1u8], usize::MAX)),
                call!(group.broadcast_value(None::<&u8>, 0)).map(drop),
                call!(group.allgather_into(&three, &mut [0; 8])),
                call!(group.allgatherv_into(&three, &mut [0; 3], &[1, 1, 1])),
                call!(group.allgatherv_into(&three, &mut [0; 3], &[3, usize::MAX, 1])),
                call!(group.gather(&three, 3)).map(drop),
                call!(group.gather_into(&three, &mut [0; 8], 0)),
                call!(group.gatherv_into(&three, &mut [0; 4], &[3, 1, 1], 0)),
                call!(group.scatter(&four, &mut [0], 0)),
                call!(group.scatterv(&three, &mut [0], &[1, 1, 2], 0)),
                call!(group.alltoall(&four, &mut [0; 4])),
                call!(group.alltoallv(&three, &huge)).map(drop),
                call!(group.alltoallv_into(&three, &[1, 1, 1], &mut [0; 3], &[1, 1])),
                call!(group.scan(&mut [1f32], Op::Mean)),
                call!(group.allgather_in_place(&mut [0u8; 4])),
                call!(group.reduce_scatter_in_place(&mut [0u8; 4], Op::Sum)),
                call!(group.allgather_list(&three, &mut [&mut [0; 3], &mut [0; 3]])),
                call!(group.gather_list(&[0], &mut [&mut [0; 1], &mut [0; 2], &mut []], 0)),
                call!(group.scatter_list(&[&three], &mut [0], 0)),
                call!(group.reduce_scatter_list(&[&three, &three, &three], &mut [0], Op::Sum)),
                call!(group.alltoall_list(&[&three, &[], &[]], &mut [&mut [0], &mut [], &mut []])),
                call!(group.reduce_values(1, |a, b| a + b, 3)).map(drop),
                call!(group.send(&three, 3, 0)),
                call!(group.recv::<u32>(3, 0)).map(drop),
            ];
            let errors = refusals.map(failure);
            for error in &errors {
                assert_eq!(error.kind(), ErrorKind::Argument, "{error}");
            }
            assert_says(&errors[0], &["mean", "i32"]);
        }
        group.assert_works();
    });
}

#[test]
fn a_value_that_would_arrive_as_another_is_refused() {
    on_each([Placement::Shared(1)], |group, _| {
        let refusals = [
            call!(group.broadcast_value(Some(&Some(None::<u8>)), 0)).map(drop),
            call!(group.allgather_values(&vec![(1, Some(()))])).map(drop),
            call!(group.allreduce_values(Ok::<_, u8>(Some(Value::Null)), |a, _| a)).map(drop),
        ];
        for error in refusals.map(failure) {
            assert_eq!(error.kind(), ErrorKind::Argument, "{error}");
            assert_says(&error, &["would arrive as `None`"]);
        }
        let whole = (None::<Option<u8>>, Some(Some(1)), Some(vec![None::<u8>]), json!({"a": null}));
        assert_eq!(call!(group.broadcast_value(Some(&whole), 0)).unwrap(), whole);
    });
}

#[test]
fn a_limit_and_a_label_go_with_a_call_that_is_refused_or_never_polled() {
    Ranks::new(2).threads(|rank| {
        let mut group = drive(rank.builder().connect(rank.store())).unwrap();
        for refused in [true, false] {
            if rank.rank() == 0 {
                let (group, mut data) = (group.within(Duration::from_millis(1)).label("lost"), [1]);
                match refused {
                    true => drop(failure(drive(group.allreduce(&mut data, Op::Mean)))),
                    false => drop(group.allreduce(&mut data, Op::Sum)),
                }
            } else {
                thread::sleep(Duration::from_secs(1));
            }
            drive(group.barrier()).unwrap();
        }
        Member::from(group).assert_works();
    });
}
