//! The library as a guest in a large program.
#![allow(unsafe_code)]

use crate::harness::{
    MOMENT, Member, assert_holdings_return_to, assert_pass, assert_verdict, drive, holdings,
    processes, supervise,
};
use crate::support::{self, descriptors, field, kill_self, meet};
use allhands::{
    ErrorKind, Op,
    testing::{Rank, Ranks},
};
use std::{
    fs::File,
    io::{Read, Write},
    process::{Command, Stdio},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    thread,
    time::Duration,
};

#[test]
fn no_signal_handler_is_installed_and_our_threads_take_no_signals() {
    processes(2, &[], |rank| {
        let dispositions =
            || ["SigCgt", "SigIgn", "SigBlk"].map(|name| field("/proc/thread-self/status", name));
        let (before, threads_before) = (dispositions(), support::threads());
        let mut group = rank.connect_blocking().unwrap();
        group.start_allreduce(vec![1], Op::Sum).unwrap().wait().unwrap();
        assert_eq!(dispositions(), before);

        // An idle helper thread may end at any moment. While it does, its status counts no threads.
        let mask = |thread: String| {
            let status = std::fs::read_to_string(format!("{thread}/status")).ok()?;
            let value = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap();
            let blocked = u64::from_str_radix(value("SigBlk:").trim(), 16).unwrap();
            (value("Threads:").trim() != "0").then_some((thread, blocked))
        };
        let ours = support::threads().into_iter().filter(|thread| !threads_before.contains(thread));
        let ours: Vec<_> = ours.filter_map(mask).collect();
        assert!(!ours.is_empty());
        for (thread, blocked) in ours {
            for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGCHLD, libc::SIGUSR1] {
                assert!(blocked >> (signal - 1) & 1 == 1, "{thread} takes signal {signal}");
            }
        }
        meet(&rank, "looked");
    });
}

#[test]
fn calls_ride_out_a_storm_of_signals() {
    static CAUGHT: AtomicUsize = AtomicUsize::new(0);
    extern "C" fn count(_: libc::c_int) {
        CAUGHT.fetch_add(1, SeqCst);
    }
    processes(3, &[], |rank| {
        // SAFETY: the handler only touches an atomic, and zeroes are a valid `sigaction`. With no
        // SA_RESTART, system calls fail with EINTR.
        let caller = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = count as *const () as usize;
            assert_eq!(libc::sigaction(libc::SIGUSR1, &raw const action, std::ptr::null_mut()), 0);
            libc::pthread_self()
        };
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    // SAFETY: the caller outlives this scope.
                    unsafe { libc::pthread_kill(caller, libc::SIGUSR1) };
                    thread::sleep(Duration::from_micros(300));
                }
            });
            let outcome = std::panic::catch_unwind(|| {
                let mut group = Member::of(&rank);
                for round in 0..30 {
                    thread::sleep(Duration::from_millis(u64::from(round % 3 == rank.rank()) * 5));
                    group.assert_works();
                }
            });
            done.store(true, SeqCst);
            assert!(outcome.is_ok() && CAUGHT.load(SeqCst) > 0);
        });
    });
}

#[test]
fn writing_to_a_dead_peer_raises_no_sigpipe() {
    processes(3, &[0], |rank| {
        // SAFETY: restoring the default disposition runs no code of ours.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        let mut group = Member::of(&rank);
        meet(&rank, "formed");
        if rank.rank() == 0 {
            kill_self();
        }
        thread::sleep(MOMENT);
        let result = call!(group.allreduce(&mut vec![0u8; 16 << 20], Op::Sum));
        assert_verdict(result, ErrorKind::Exited, &[0]);
    });
}

#[test]
fn child_processes_inherit_no_descriptors() {
    let inherited = || {
        let mut cat = Command::new("cat");
        let mut child = cat.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        // `spawn` may return before the kernel has closed what the child must not inherit.
        child.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
        child.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        let count = |kind| {
            descriptors(&child.id().to_string())
                .iter()
                .filter(|target| target.contains(kind))
                .count()
        };
        let counts = ["socket:", "anon_inode:", "memfd:"].map(count);
        child.wait().unwrap();
        counts
    };
    processes(3, &[], |rank| {
        let before = inherited();
        let mut group = Member::of(&rank);
        let (me, mut copy) = (rank.rank(), group.duplicate());
        call!(group.send_recv(&[0u8], (me + 1) % 3, (me + 2) % 3, 0)).unwrap();
        copy.assert_works();
        assert_eq!(inherited(), before);
        meet(&rank, "looked");
    });
}

#[test]
fn a_forked_child_that_drops_its_copy_of_the_group_does_no_harm() {
    processes(2, &[], |rank| {
        let mut group = Member::from(rank.connect_blocking().unwrap());
        group.assert_works();
        // SAFETY: the child only drops the group, as a data loader's worker would, and exits.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(30);
                drop(group);
                libc::_exit(0);
            }
            let mut status = -1;
            assert_eq!((libc::waitpid(child, &raw mut status, 0), status), (child, 0));
        }
        thread::sleep(MOMENT);
        group.assert_works();
    });
}

#[test]
fn a_forked_child_cannot_make_calls_and_does_not_hide_its_parents_death() {
    processes(2, &[1], |rank| {
        let mut group = rank.connect_blocking().unwrap();
        let mailbox = group.mailbox();
        group.start(|group| group.barrier()).unwrap().wait().unwrap();
        if rank.rank() == 0 {
            assert_eq!(group.allreduce_one(1, Op::Sum).unwrap(), 2);
            support::cue(&rank, "summed");
            let error =
                crate::harness::assert_verdict(group.barrier(), allhands::ErrorKind::Exited, &[1]);
            return support::cue(&rank, &format!("{:?}", error.kind()));
        }
        // SAFETY: the child makes calls that must fail before they take any lock, waits, and exits.
        if unsafe { libc::fork() } == 0 {
            let outcomes = [
                group.allreduce(&mut [100], Op::Sum),
                group.send(&[0u8], 0, 0),
                mailbox.send(&[0u8], 0, 0),
                group.start(|group| group.barrier()).map(drop),
                group.subgroup(&[1]).map(drop),
            ];
            if outcomes
                .iter()
                .all(|it| it.as_ref().is_err_and(|it| it.to_string().contains("fork")))
            {
                support::cue(&rank, "refused");
                support::await_cue(&rank, "Exited");
            }
            // SAFETY: this ends the process at once.
            unsafe { libc::_exit(0) };
        }
        support::await_cue(&rank, "refused");
        assert_eq!(group.allreduce_one(1, Op::Sum).unwrap(), 2);
        support::await_cue(&rank, "summed");
        support::kill_self();
    });
}

#[test]
fn descriptors_beyond_the_reach_of_select_work() {
    processes(2, &[], |rank| {
        support::limit_descriptors(None);
        let _clutter: Vec<File> = (0..1100).map(|_| File::open("/dev/null").unwrap()).collect();
        let mut group = Member::of(&rank);
        thread::sleep(MOMENT * rank.rank() as u32);
        group.assert_works();
    });
}

#[test]
fn groups_that_come_and_go_leak_nothing() {
    processes(3, &[], |rank| {
        drive(async {});
        let before = holdings();
        for round in 0..30 {
            let mut group = Member::of(&rank);
            group.assert_works();
            group.duplicate().assert_works();
            call!(group.start_allreduce(vec![1], Op::Sum)).unwrap().wait().unwrap();
            if round % 2 == 0 {
                call!(group.allreduce(&mut vec![0u8; rank.rank()], Op::Sum)).unwrap_err();
            }
        }
        assert_holdings_return_to(before);
    });
}

#[test]
fn nothing_is_printed_even_on_failure() {
    let body = |rank: Rank| {
        let mut group = Member::of(&rank);
        group.assert_works();
        meet(&rank, "worked");
        if rank.rank() == 0 {
            kill_self();
        }
        call!(group.barrier()).unwrap_err();
    };
    supervise(3, body, |launcher| {
        let mut ranks = launcher.start_all();
        assert_pass(&mut ranks[1..], &[]);
        assert!(ranks.iter().all(|rank| rank.output().trim().is_empty()));
    });
}

#[test]
fn the_blocking_api_works_inside_a_runtime() {
    Ranks::new(2).threads(|rank| {
        drive(async { Member::from(rank.connect_blocking().unwrap()).assert_works() })
    });
}

#[test]
fn a_group_outlives_the_runtime_that_formed_it() {
    processes(2, &[], |rank| {
        let mut group = allhands::testing::block_on(rank.connect()).unwrap();
        for late in [0, 1, 0, 1] {
            thread::sleep(MOMENT / 4 * u32::from(late == rank.rank()));
            assert_eq!(allhands::testing::block_on(group.allreduce_one(1, Op::Sum)).unwrap(), 2);
        }
    });
}

#[test]
fn all_ranks_can_be_tasks_of_one_runtime() {
    let runtimes =
        [tokio::runtime::Builder::new_current_thread, tokio::runtime::Builder::new_multi_thread];
    for runtime in runtimes {
        Ranks::new(1).threads(move |rank| {
            runtime().enable_all().build().unwrap().block_on(async {
                let mut tasks = tokio::task::JoinSet::new();
                for index in 0..4 {
                    let builder = allhands::Group::builder(index, 4).interface("lo");
                    let store = rank.store();
                    tasks.spawn(async move {
                        let mut values = vec![1u32; 1 << 20];
                        builder.connect(store).await?.allreduce(&mut values, Op::Sum).await?;
                        Ok::<_, allhands::Error>(values.iter().all(|&sum| sum == 4))
                    });
                }
                assert!(tasks.join_all().await.into_iter().all(Result::unwrap));
            });
        });
    }
}
