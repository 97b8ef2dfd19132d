//! Bad arguments are refused before any I/O.

use crate::harness::{Placement, assert_says, failure, on_each};
use allhands::{ErrorKind, Op};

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
