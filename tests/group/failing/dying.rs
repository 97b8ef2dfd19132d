//! Ranks that are killed, stop, lag or leave.

use crate::harness::{
    FOUR, MOMENT, Member, SHORT_LIVENESS, assert_pass, assert_says, assert_verdict, failure,
    on_each, processes, start_ready, supervise,
};
use crate::support::{await_cue, cue, kill_self, meet, signal, stop};
use allhands::{
    ErrorKind, Op,
    testing::{Rank, Ranks},
};
use rustix::process::Signal;
use std::{process, thread, time::Duration};

#[test]
fn a_rank_killed_before_it_dials_is_named() {
    let body = |rank: Rank| {
        println!("joining");
        let error = failure(
            rank.builder()
                .connect_timeout(Duration::from_secs(10))
                .blocking()
                .connect(rank.store()),
        );
        assert_eq!(error.culprits(), [2], "{error}");
    };
    supervise(4, body, |launcher| {
        let mut ranks: Vec<_> = (0..3).map(|rank| launcher.start(rank)).collect();
        // Rank 2 checks in, and is stopped before the roster can reach it.
        ranks[0].wait_for("joining");
        ranks[2].wait_for("joining");
        thread::sleep(MOMENT * 2);
        stop(&ranks[2]);
        ranks.push(launcher.start(3));
        ranks[3].wait_for("joining");
        thread::sleep(MOMENT * 5);
        ranks[2].kill();
        assert_pass(&mut ranks, &[2]);
    });
}

#[test]
fn a_rank_killed_while_idle_is_named_with_its_pid_and_the_group_stays_failed() {
    for victim in [0, 3] {
        processes(5, &[victim], |rank| {
            let mut group = Member::of(&rank);
            let pids = call!(group.allgather_one(process::id())).unwrap();
            meet(&rank, "idle");
            if rank.rank() == victim {
                kill_self();
            }
            let error = assert_verdict(call!(group.barrier()), ErrorKind::Exited, &[victim]);
            let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
            assert_says(&error, &["barrier #2", &format!("({host}, pid {})", pids[victim])]);
            assert_verdict(call!(group.allreduce_one(1, Op::Sum)), ErrorKind::Exited, &[victim]);
        });
    }
}

#[test]
fn a_rank_killed_inside_a_64_mib_call_is_named_and_inputs_survive() {
    let body = |rank: Rank| {
        let mut group = Member::of(&rank);
        let (input, mut output) = (vec![1u64; 8 << 20], vec![0; 8 << 20]);
        call!(group.barrier()).unwrap();
        println!("ready");
        let mut calls =
            std::iter::repeat_with(|| call!(group.allreduce_into(&input, &mut output, Op::Sum)));
        assert_verdict(calls.find(Result::is_err).unwrap(), ErrorKind::Exited, &[1]);
        assert!(input.iter().all(|&value| value == 1));
    };
    supervise(4, body, |launcher| {
        let mut ranks = start_ready(launcher);
        thread::sleep(MOMENT);
        ranks[1].kill();
        assert_pass(&mut ranks, &[1]);
    });
}

#[test]
fn exactly_the_stopped_ranks_are_named() {
    for victims in [&[1, 4][..], &[0]] {
        let body = |rank: Rank| {
            let mut group = Member::built(rank.builder().liveness_timeout(SHORT_LIVENESS), &rank);
            println!("ready");
            await_cue(&rank, "stopped");
            assert_verdict(call!(group.allreduce_one(1, Op::Sum)), ErrorKind::Frozen, victims);
        };
        supervise(6, body, |launcher| {
            let mut ranks = start_ready(launcher);
            victims.iter().for_each(|&victim| stop(&ranks[victim]));
            cue(&launcher.rank(0), "stopped");
            assert_pass(&mut ranks, victims);
        });
    }
}

/// Stops some of six ranks for a while, in the middle of a job that must then succeed.
fn pause(victims: &[usize], pause: Duration, liveness: Duration) {
    let body = |rank: Rank| {
        let mut group = Member::built(rank.builder().liveness_timeout(liveness), &rank);
        println!("ready");
        await_cue(&rank, "stopped");
        group.assert_works();
        thread::sleep(MOMENT);
        group.assert_works();
    };
    supervise(6, body, |launcher| {
        let mut ranks = start_ready(launcher);
        victims.iter().for_each(|&victim| stop(&ranks[victim]));
        cue(&launcher.rank(0), "stopped");
        thread::sleep(pause);
        victims.iter().for_each(|&victim| signal(&ranks[victim], Signal::CONT));
        assert_pass(&mut ranks, &[]);
    });
}

#[test]
fn stopped_ranks_that_resume_in_time_finish_the_job() {
    pause(&[0, 4], MOMENT * 3, Duration::from_secs(30));
}

#[test]
fn a_job_that_is_suspended_as_a_whole_goes_on() {
    pause(&[0, 1, 2, 3, 4, 5], SHORT_LIVENESS + MOMENT * 3, SHORT_LIVENESS);
}

#[test]
fn a_rank_that_blocks_its_runtime_is_not_declared_dead() {
    processes(3, &[], |rank| {
        let mut group = Member::built(rank.builder().liveness_timeout(SHORT_LIVENESS), &rank);
        if rank.rank() == 0 {
            crate::harness::drive(async { thread::sleep(SHORT_LIVENESS * 3 / 2) });
        }
        group.assert_works();
    });
}

#[test]
fn a_timeout_names_the_rank_that_never_entered_and_shows_its_last_call() {
    processes(4, &[], |rank| {
        let mut group = Member::of(&rank);
        call!(group.allgather_one(0u8)).unwrap();
        meet(&rank, "entering");
        if rank.rank() != 2 {
            let result = call!(group.within(Duration::from_secs(2)).barrier());
            assert_says(&assert_verdict(result, ErrorKind::Absent, &[2]), &["#2", "allgather"]);
        }
        meet(&rank, "done");
    });
}

#[test]
fn a_timeout_of_its_own_holds_for_one_call_only() {
    processes(2, &[], |rank| {
        let mut group = Member::of(&rank);
        if rank.rank() == 0 {
            // A root's small send needs nothing from the other rank.
            call!(group.within(Duration::from_secs(1)).broadcast(&mut [1u8], 0)).unwrap();
        } else {
            call!(group.broadcast(&mut [0u8], 0)).unwrap();
            thread::sleep(Duration::from_millis(1500));
        }
        group.assert_works();
    });
}

/// Rank 1 leaves while ranks 0 and 2 wait in a barrier. Rank 3 enters only after that.
fn leave_early(rank: &Rank, panicking: bool) {
    let mut group = Member::of(rank);
    meet(rank, "formed");
    if rank.rank() == 1 {
        thread::sleep(MOMENT);
        let leave = move || {
            let _group = group;
            assert!(!panicking, "rank 1 gives up");
        };
        assert_eq!(thread::spawn(leave).join().is_err(), panicking);
        return cue(rank, "dropped");
    }
    if rank.rank() == 3 {
        await_cue(rank, "dropped");
    }
    let error = assert_verdict(call!(group.barrier()), ErrorKind::Left, &[1]);
    assert_eq!(error.to_string().contains("panic"), panicking, "{error}");
}

#[test]
fn a_process_that_panics_or_returns_early_is_named() {
    for panicking in [false, true] {
        processes(4, &[], |rank| leave_early(&rank, panicking));
    }
}

#[test]
fn a_thread_that_panics_or_returns_early_is_named() {
    for panicking in [false, true] {
        Ranks::new(4).threads(move |rank| leave_early(&rank, panicking));
    }
}

#[test]
fn a_root_may_exit_straight_after_its_broadcast() {
    for (length, abruptly) in [(8 << 20, false), (8 << 20, true), (100_000, true), (8, true)] {
        processes(4, &[], |rank| {
            let mut group = Member::of(&rank);
            let mut bytes = vec![u8::from(rank.rank() == 0); length];
            thread::sleep(MOMENT / 2 * rank.rank() as u32);
            call!(group.broadcast(&mut bytes, 0)).unwrap();
            assert!(bytes.iter().all(|&byte| byte == 1));
            if abruptly {
                process::exit(0);
            }
        });
    }
}

#[test]
fn senders_may_exit_straight_after_a_run_of_short_gathers() {
    processes(4, &[], |rank| {
        let mut group = Member::of(&rank);
        let mut all = vec![0; if rank.rank() == 0 { 4 } else { 0 }];
        group.assert_works();
        for round in 0..100 {
            if rank.rank() == 0 && round == 20 {
                thread::sleep(MOMENT);
            }
            call!(group.gather_into(&[round + rank.rank()], &mut all, 0)).unwrap();
            assert!(all.iter().enumerate().all(|(from, &value)| value == round + from));
        }
        process::exit(0);
    });
}

#[test]
fn every_rank_may_exit_straight_after_its_last_allreduce() {
    for _ in 0..5 {
        processes(7, &[], |rank| {
            let mut group = Member::of(&rank);
            group.assert_works();
            process::exit(0);
        });
    }
}

#[test]
fn closing_needs_no_barrier_and_is_reported_to_those_who_go_on() {
    processes(3, &[], |rank| {
        let mut group = rank.connect_blocking().unwrap();
        group.allreduce_one(1, Op::Sum).unwrap();
        if rank.rank() == 1 {
            group.close().unwrap();
            return meet(&rank, "summed");
        }
        meet(&rank, "summed");
        assert_verdict(group.barrier(), ErrorKind::Left, &[1]);
    });
}

#[test]
fn an_abort_reaches_every_rank_with_its_reason() {
    on_each(FOUR, |group, rank| {
        meet(rank, "formed");
        if rank.rank() == 3 {
            ask!(group.abort("the loss is NaN"));
        }
        let error = assert_verdict(call!(group.barrier()), ErrorKind::Aborted, &[3]);
        assert_says(&error, &["the loss is NaN"]);
    });
}

#[test]
fn another_thread_can_abort_a_blocked_call() {
    for aborter in [0, 1] {
        processes(4, &[], |rank| {
            let mut group = Member::of(&rank);
            meet(&rank, "formed");
            if rank.rank() == aborter {
                let handle = ask!(group.abort_handle());
                thread::spawn(move || {
                    thread::sleep(MOMENT);
                    handle.abort("out of disk");
                });
            } else if rank.rank() == 3 {
                await_cue(&rank, "returned");
            }
            // Rank 3 comes once a blocked call has failed. Then all have entered the first barrier,
            // so it passes wherever it outruns the news.
            let outcome = call!(group.barrier()).and_then(|()| call!(group.barrier()));
            let error = assert_verdict(outcome, ErrorKind::Aborted, &[aborter]);
            assert_says(&error, &["out of disk"]);
            cue(&rank, "returned");
        });
    }
}

#[test]
fn the_first_send_to_a_rank_that_is_known_to_be_dead_fails() {
    type Send = fn(&mut allhands::blocking::Group) -> allhands::Result<()>;
    let sends: [Send; 6] = [
        |group| group.send(&[1_u8], 1, 0),
        |group| group.send(&[1_u8; 1000], 1, 0),
        |group| group.mailbox().send(&[1_u8], 1, 0),
        |group| group.mailbox().start_send(vec![1_u8], 1, 0)?.wait().map(drop),
        |group| group.broadcast(&mut [1_u8], 0),
        |group| group.reduce(&mut [1_u8], Op::Sum, 1),
    ];
    // Each send has a group of its own. Its receiver is a rank of its own too, since a failure
    // poisons every group that holds the rank at fault.
    processes(1 + sends.len(), &[1, 2, 3, 4, 5, 6], |rank| {
        let mut whole = rank.connect_blocking().unwrap();
        let receivers = (1..rank.size()).filter(|&other| [0, other].contains(&rank.rank()));
        let mut pairs = Vec::from_iter(receivers.map(|other| whole.subgroup(&[0, other]).unwrap()));
        for pair in &mut pairs {
            let peer = 1 - pair.rank();
            pair.send_recv(&[0_u8], peer, peer, 0).unwrap();
            pair.broadcast(&mut [0_u8], 0).unwrap();
            pair.reduce(&mut [0_u8], Op::Sum, 1).unwrap();
        }
        meet(&rank, "linked");
        if rank.rank() > 0 {
            kill_self();
        }
        // An exit alone fails nothing, so there is no event to wait for.
        thread::sleep(Duration::from_secs(2));
        for (send, pair) in sends.iter().zip(&mut pairs) {
            assert_eq!(failure(send(pair)).kind(), ErrorKind::Exited);
        }
    });
}
