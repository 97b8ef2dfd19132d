//! Tagged messages.

use crate::harness::{
    FOUR, MOMENT, Member, Placement, assert_same, assert_says, assert_verdict, drive, failure,
    on_each, processes,
};
use crate::support::{await_cue, cue, cued, kill_self, meet};
use allhands::{ErrorKind, Op};
use fastrand::Rng;
use std::{thread, time::Duration};

const PAIRS: [Placement; 2] = [Placement::Tcp(2), Placement::Shared(2)];

#[test]
fn messages_keep_their_order_for_each_source_and_tag() {
    on_each(FOUR, |group, rank| {
        let me = rank.rank();
        let message = |from: usize, to: usize, tag: u32, number: u64| -> Vec<u64> {
            let mut rng =
                Rng::with_seed((from * 4 + to) as u64 * 1000 + u64::from(tag % 7) * 100 + number);
            (0..[0, 1, 9, 500, 20_000][rng.usize(..5)]).map(|_| rng.u64(..)).collect()
        };
        let peers = || (0..4).filter(|&peer| peer != me);
        for number in 0..8 {
            for (to, tag) in peers().flat_map(|to| [(to, 0), (to, 1), (to, u32::MAX)]) {
                call!(group.send(&message(me, to, tag, number), to, tag)).unwrap();
            }
        }
        for (from, tag) in peers().rev().flat_map(|from| [(from, u32::MAX), (from, 0), (from, 1)]) {
            for number in 0..8 {
                let expected = message(from, me, tag, number);
                let mut got = vec![0; expected.len()];
                match number % 2 {
                    0 => got = call!(group.recv(from, tag)).unwrap(),
                    _ => call!(group.recv_into(&mut got, from, tag)).unwrap(),
                }
                assert_same(&got, &expected, &format!("message {number} from {from}, tag {tag}"));
            }
        }
    });
}

#[test]
fn recv_any_hears_every_sender_in_order() {
    on_each(FOUR, |group, rank| {
        if rank.rank() > 0 {
            return (0..50)
                .for_each(|number| call!(group.send(&[rank.rank(), number], 0, 7)).unwrap());
        }
        let mut next = [0; 4];
        for _ in 0..150 {
            let (from, message) = call!(group.recv_any::<usize>(7)).unwrap();
            assert_eq!(message, [from, next[from]]);
            next[from] += 1;
        }
    });
}

#[test]
fn a_ring_of_send_recv_larger_than_the_buffer_does_not_deadlock() {
    on_each([Placement::Tcp(3), Placement::Shared(3)], |group, rank| {
        let (me, length) = (rank.rank(), 9 << 20);
        let got = call!(group.send_recv(&vec![me as u64; length], (me + 1) % 3, (me + 2) % 3, 0));
        assert!(got.unwrap() == vec![(me as u64 + 2) % 3; length]);
    });
}

#[test]
fn messages_in_flight_do_not_disturb_collectives() {
    on_each(FOUR, |group, rank| {
        let (me, partner) = (rank.rank(), rank.rank() ^ 1);
        for _ in 0..me {
            call!(group.send(&[me], partner, 1)).unwrap();
        }
        group.assert_works();
        for _ in 0..partner {
            assert_eq!(call!(group.recv::<usize>(partner, 1)).unwrap(), [partner]);
        }
        group.assert_works();
    });
}

#[test]
fn send_waits_once_the_unasked_messages_fill_the_buffer() {
    on_each(PAIRS, |group, rank| {
        if rank.rank() == 0 {
            for number in 0..160u8 {
                call!(group.send(&vec![number; 1 << 20], 1, 0)).unwrap();
                match number {
                    // Passing over these to reach another tag must fit in 64 MiB.
                    59 => call!(group.send(&[0u8], 1, 1)).unwrap(),
                    140 => cue(rank, "far ahead"),
                    _ => {}
                }
            }
        } else {
            call!(group.recv::<u8>(0, 1)).unwrap();
            thread::sleep(MOMENT * 3);
            assert!(!cued(rank, "far ahead"));
            for number in 0..160u8 {
                assert!(call!(group.recv::<u8>(0, 0)).unwrap() == vec![number; 1 << 20]);
            }
        }
    });
}

#[test]
fn a_recv_dropped_in_select_loses_nothing() {
    processes(2, &[], |rank| {
        drive(async {
            let mut group = rank.connect().await.unwrap();
            let mut dropped = 0;
            for number in 0..20u32 {
                let message = vec![number; 1 << number];
                if rank.rank() == 0 {
                    await_cue(&rank, "dropped one");
                    group.send(&message, 1, 3).await.unwrap();
                    continue;
                }
                let got = loop {
                    tokio::select! {
                        biased;
                        got = group.recv::<u32>(0, 3) => break got.unwrap(),
                        () = tokio::task::yield_now() => dropped += 1,
                    }
                    if dropped == 1 {
                        cue(&rank, "dropped one");
                    }
                };
                assert!(got == message);
            }
            assert_eq!(group.allreduce_one(1, Op::Sum).await.unwrap(), 2);
        });
    });
}

#[test]
fn a_message_of_another_type_or_length_is_an_error() {
    on_each(PAIRS, |group, rank| match rank.rank() {
        0 => call!(group.send(&[1i32; 4], 1, 0)).unwrap(),
        _ => assert_says(&failure(call!(group.recv::<f32>(0, 0))), &["i32", "f32"]),
    });
    on_each(PAIRS, |group, rank| match rank.rank() {
        0 => call!(group.send(&[1i32; 47], 1, 0)).unwrap(),
        _ => assert_says(&failure(call!(group.recv_into(&mut [0i32; 53], 0, 0))), &["47", "53"]),
    });
}

#[test]
fn what_a_dead_rank_sent_arrives_and_then_it_is_named() {
    processes(3, &[1], |rank| {
        let mut group = Member::of(&rank);
        meet(&rank, "formed");
        if rank.rank() == 1 {
            call!(group.send(&[5u8; 1000], 0, 0)).unwrap();
            kill_self();
        }
        if rank.rank() == 0 {
            thread::sleep(MOMENT);
            assert_eq!(call!(group.recv::<u8>(1, 0)).unwrap(), [5; 1000]);
            cue(&rank, "received");
        }
        await_cue(&rank, "received");
        assert_verdict(call!(group.recv::<u8>(1, 0)), ErrorKind::Exited, &[1]);
    });
}

#[test]
fn a_recv_that_nobody_answers_times_out_and_names_the_source() {
    on_each(PAIRS, |group, rank| {
        meet(rank, "formed");
        if rank.rank() == 0 {
            let error = failure(call!(group.within(Duration::from_millis(300)).recv::<u8>(1, 0)));
            assert_eq!(error.culprits(), [1], "{error}");
        }
        meet(rank, "done");
    });
}

#[test]
fn a_limit_belongs_to_its_message_even_if_that_is_refused_or_never_polled() {
    processes(2, &[], |rank| {
        drive(async {
            let (mut group, limit) = (rank.connect().await.unwrap(), Duration::from_millis(20));
            for refused in [true, false] {
                match rank.rank() {
                    0 if refused => assert!(group.within(limit).send(&[0u8], 2, 0).await.is_err()),
                    0 => drop(group.within(limit).recv::<u8>(1, 0)),
                    _ => thread::sleep(MOMENT),
                }
                group.barrier().await.unwrap();
            }
        });
    });
}
