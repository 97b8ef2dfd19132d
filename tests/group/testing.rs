//! The test helpers themselves: a harness that cannot fail would prove nothing.

use crate::support::{await_cue, cue};
use allhands::{Op, blocking::Group, testing::Ranks};
use std::{
    panic::{UnwindSafe, catch_unwind},
    thread,
    time::Duration,
};

fn complaint(job: impl FnOnce() + UnwindSafe) -> String {
    catch_unwind(job).err().map_or_else(String::new, |payload| *payload.downcast().unwrap())
}

#[test]
fn processes_are_distinct_and_find_their_group_in_the_environment() {
    for size in [1, 3] {
        Ranks::new(size).processes(|rank| {
            let mut group = Group::from_env().unwrap();
            assert_eq!((group.rank(), group.size()), (rank.rank(), size));
            let mut ids = group.allgather_one(std::process::id()).unwrap();
            ids.dedup();
            assert_eq!(ids.len(), size);
        });
    }
}

#[tokio::test]
async fn processes_can_be_started_from_an_async_test() {
    Ranks::new(2).processes(|rank| {
        let sum = async { rank.connect().await?.allreduce_one(2, Op::Sum).await };
        assert_eq!(allhands::testing::block_on(sum).unwrap(), 4);
    });
}

#[test]
fn a_failing_process_fails_the_test_with_every_ranks_output() {
    let text = complaint(|| {
        Ranks::new(2).processes(|rank| {
            if rank.rank() == 0 {
                println!("all is well here");
                cue(&rank, "printed");
            } else {
                await_cue(&rank, "printed");
                panic!("but not here");
            }
        });
    });
    for part in ["rank 1 failed", "--- rank 0 ---\nall is well here", "but not here"] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn a_failing_thread_fails_the_test_and_is_named() {
    let text = complaint(|| drop(Ranks::new(3).threads(|rank| assert!(rank.rank() != 2, "oops"))));
    assert_eq!(text, "rank 2 panicked: oops");
}

#[test]
fn a_rank_that_hangs_fails_the_test_at_the_deadline() {
    let ranks = Ranks::new(1).deadline(Duration::from_millis(100));
    let hang = |_| thread::sleep(Duration::from_secs(1000));
    for text in [complaint(|| ranks.processes(hang)), complaint(|| drop(ranks.threads(hang)))] {
        assert!(text.contains("rank 0 was still running"), "{text}");
    }
}

#[test]
fn processes_started_from_another_thread_do_not_pass_in_silence() {
    let job = || complaint(|| Ranks::new(1).processes(drop));
    let text = thread::Builder::new().name("no_such_test".into()).spawn(job).unwrap().join();
    assert!(text.unwrap().contains("never reached its job"));
}
