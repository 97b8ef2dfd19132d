//! Ranks that disagree about the call.

use crate::harness::{
    FOUR, Member, Placement, assert_says, assert_verdict, drive, failure, processes,
};
use crate::support::{await_cue, cue, meet};
use allhands::{
    ErrorKind::Mismatch,
    Op, Result, blocking,
    internal::{Algorithm, Tuning},
    testing::{Rank, Ranks},
};
use std::{fmt::Debug, sync::mpsc};
use tracing::{Event, Level, Metadata, Subscriber, field::Field, span};

const ODD: usize = 2;

/// Each case runs in a new group of four, in which the closure is told whether it is the odd one.
fn assert_mismatch(words: &[&str], call: impl Fn(&mut Member, bool) -> Result<()> + Sync) {
    processes(4, &[], |rank| {
        let mut group = Member::of(&rank);
        meet(&rank, "formed");
        let result = call(&mut group, rank.rank() == ODD);
        assert_says(&assert_verdict(result, Mismatch, &[ODD]), words);
    });
}

#[test]
fn different_lengths_fail_everywhere_and_show_both() {
    processes(4, &[], |rank| {
        // Every threshold between algorithms lies between two of these.
        let powers = (1..=20).map(|power| (1 << power, (1 << power) + 1));
        let pairs = [(409_600, 409_598), (0, 1), (1, 0), (3, 500_000), (500_000, 3)];
        for (case, (usual, odd)) in pairs.into_iter().chain(powers).enumerate() {
            let (mut group, culprit) = (Member::of(&rank), case % 4);
            let mut values = vec![1f32; if rank.rank() == culprit { odd } else { usual }];
            let result = call!(group.allreduce(&mut values, Op::Sum));
            let text = assert_verdict(result, Mismatch, &[culprit]).to_string().replace(',', "");
            assert!(text.contains(&usual.to_string()) && text.contains(&odd.to_string()), "{text}");
        }
    });
}

#[test]
fn different_types_of_equal_size_show_both() {
    assert_mismatch(&["i32", "f32"], |group, odd| match odd {
        true => call!(group.allreduce(&mut [1i32; 8], Op::Sum)),
        false => call!(group.allreduce(&mut [1f32; 8], Op::Sum)),
    });
}

#[test]
fn different_operations_show_both() {
    assert_mismatch(&["sum", "max"], |group, odd| {
        call!(group.allreduce(&mut [1u64; 8], if odd { Op::Max } else { Op::Sum }))
    });
}

#[test]
fn different_calls_show_both() {
    assert_mismatch(&["allreduce", "barrier"], |group, odd| match odd {
        true => call!(group.barrier()),
        false => call!(group.allreduce(&mut [1u64; 8], Op::Sum)),
    });
}

#[test]
fn different_roots_show_by_the_next_call() {
    for (odd_root, length) in [(1, 8), (ODD, 8), (3, 1 << 20)] {
        assert_mismatch(&["broadcast", "root"], |group, odd| {
            let root = if odd { odd_root } else { 0 };
            let mut values = vec![group.place().0; length];
            call!(group.broadcast(&mut values, root))?;
            assert!(!odd || root == ODD, "took data from a call that disagrees");
            assert!(values.iter().all(|&value| value == root));
            call!(group.barrier())
        });
    }
}

#[test]
fn two_roots_show_in_a_group_too_large_for_all_pairs_to_talk() {
    processes(12, &[], |rank| {
        let mut group = Member::of(&rank);
        meet(&rank, "formed");
        let first = call!(group.broadcast(&mut [0u8], if rank.rank() == 11 { 11 } else { 0 }));
        let error = assert_verdict(first.and_then(|()| call!(group.barrier())), Mismatch, &[11]);
        assert_says(&error, &["root 0", "root 11"]);
    });
}

#[test]
fn different_counts_with_the_same_total_are_a_mismatch() {
    assert_mismatch(&["allgatherv"], |group, odd| {
        let counts = if odd { [1, 3, 2, 2] } else { [2; 4] };
        call!(group.allgatherv_into(&[1u8; 2], &mut [0; 8], &counts))
    });
}

#[test]
fn counts_that_two_ranks_disagree_on_never_pass_as_data() {
    processes(3, &[], |rank| {
        let mut group = Member::of(&rank);
        meet(&rank, "formed");
        let incoming = if rank.rank() == 1 { [3, 2, 1] } else { [2; 3] };
        let first = call!(group.alltoallv_into(&[1u8; 6], &[2; 3], &mut [0; 6], &incoming));
        assert!(first.is_err() || rank.rank() != 1);
        let error = failure(first.and_then(|()| call!(group.barrier())));
        assert!(error.kind() == Mismatch && error.culprits().contains(&1), "{error}");
    });
}

#[test]
fn a_text_about_counts_or_values_in_a_subgroup_has_the_numbers_of_the_job() {
    processes(4, &[], |rank| {
        let mut whole = Member::of(&rank);
        let mut pair = whole.split(rank.rank() as u64 % 2, 0);
        meet(&rank, "split");
        let result = match rank.rank() {
            0 => call!(pair.alltoallv_into(&[1u8; 2], &[1, 1], &mut [0; 3], &[1, 2])),
            2 => call!(pair.alltoallv_into(&[1u8; 2], &[1, 1], &mut [0; 2], &[1, 1])),
            1 => call!(pair.allreduce_values(1, i32::max)).map(drop),
            _ => call!(pair.allreduce_values("one".to_owned(), String::max)).map(drop),
        };
        let text = failure(result.and_then(|()| call!(pair.barrier()))).to_string();
        let expected = ["rank 2 sends 1 elements, and rank 0 expects 2", "the value of rank 3"];
        assert!(text.contains(expected[rank.rank() % 2]), "{text}");
        meet(&rank, "failed");
    });
}

#[test]
fn a_tie_blames_everyone() {
    processes(4, &[], |rank| {
        let mut group = Member::of(&rank);
        let result = call!(group.allreduce(&mut vec![0u8; 1 + rank.rank() / 2], Op::Sum));
        assert_verdict(result, Mismatch, &[0, 1, 2, 3]);
    });
}

/// A rank with its own tuning stands for a build with other thresholds.
fn retuned(placement: Placement, rank: &Rank, tuning: Tuning) -> Member {
    let mut group =
        drive(placement.builder(rank, Tuning::default()).connect(rank.store())).unwrap();
    drive(group.barrier()).unwrap();
    group.retune(tuning);
    meet(rank, "formed");
    group.into()
}

#[test]
fn a_rank_that_chooses_another_algorithm_or_block_is_refused() {
    let usual = Tuning {
        algorithm: Some(Algorithm::ReduceScatterAllgather),
        block: Some(4096),
        ..Tuning::default()
    };
    let others = [
        Tuning { block: Some(8192), ..usual },
        Tuning { algorithm: Some(Algorithm::Doubling), ..usual },
    ];
    for (placement, odd) in FOUR.into_iter().flat_map(|it| others.map(|odd| (it, odd))) {
        Ranks::new(4).threads(move |rank| {
            let mut group = retuned(placement, &rank, if rank.rank() == ODD { odd } else { usual });
            let mut values = Vec::from_iter((0..50_000).map(|index| index as f32));
            let error =
                assert_verdict(call!(group.allreduce(&mut values, Op::Sum)), Mismatch, &[ODD]);
            assert_says(&error, &["with blocks that hash to", "the same build"]);
        });
    }
}

#[test]
fn a_later_phase_that_differs_is_refused_too() {
    Ranks::new(3).threads(|rank| {
        // The first phase names only the packing, and the blocks show in the second.
        let block = Some(if rank.rank() == ODD { 8192 } else { 4096 });
        let tuning = Tuning { block, ..Tuning::default() };
        let mut group = retuned(Placement::Shared(3), &rank, tuning);
        let mut values = Vec::from_iter(0..50_000);
        let error = failure(call!(group.allreduce_many(&mut [&mut values[..]], Op::Sum)));
        assert!(error.kind() == Mismatch && error.culprits().contains(&ODD), "{error}");
    });
}

#[test]
fn calls_that_cross_differ_by_their_labels_with_no_setting() {
    // A labelled call may cross one with another label, or one with none.
    for odd_label in [Some("rows"), None] {
        Ranks::new(3).threads(move |rank| {
            let mut group = Member::of(&rank);
            meet(&rank, "formed");
            if let Some(label) = if rank.rank() == ODD { odd_label } else { Some("loss") } {
                ask!(group.label(label).rank());
            }
            let result = call!(group.allreduce_one(1_u64, Op::Sum));
            let error = assert_verdict(result, Mismatch, &[ODD]);
            assert_says(&error, &["only the labels differ", "ALLHANDS_CHECK_LABELS=0"]);
        });
    }
}

#[test]
fn ranks_may_label_differently_once_the_check_is_turned_off() {
    Ranks::new(3).threads(|rank| {
        let mut group = Member::built(rank.builder().check_labels(false), &rank);
        let label = format!("rank {}", rank.rank());
        assert_eq!(call!(group.label_owned(label).allreduce_one(1_u64, Op::Sum)).unwrap(), 3);
    });
}

/// Last calls in which each of two ranks only sends, and so sees nothing of the other's.
const ONLY_SENDING: [fn(&mut blocking::Group) -> Result<()>; 3] = [
    |group| group.broadcast(&mut [1_u8], group.rank()),
    |group| group.reduce(&mut [1_u8], Op::Sum, 1 - group.rank()),
    |group| group.start(|group| group.broadcast(&mut [1_u8], group.rank()))?.wait(),
];

/// Makes one of those calls, on the whole job or on a group that is made from it.
fn disagree(rank: &Rank, case: usize) -> (blocking::Group, Option<blocking::Group>) {
    let mut job = rank.connect_blocking().unwrap();
    let mut part = (case >= ONLY_SENDING.len()).then(|| job.duplicate().unwrap());
    let group = part.as_mut().unwrap_or(&mut job);
    // These make the links, so that the last call waits for nothing.
    group.start(|group| group.barrier()).unwrap().wait().unwrap();
    group.barrier().unwrap();
    meet(rank, "linked");
    // A call that happens to wait finds the mismatch by itself, and `close` then repeats it.
    let _ = ONLY_SENDING[case % ONLY_SENDING.len()](group);
    meet(rank, "called");
    match part {
        Some(part) => (part, Some(job)),
        None => (job, None),
    }
}

#[test]
fn a_disagreement_on_the_last_root_fails_the_later_close() {
    for case in 0..2 * ONLY_SENDING.len() {
        processes(2, &[], |rank| {
            let (group, _job) = disagree(&rank, case);
            if rank.rank() == 0 {
                drop(group);
                cue(&rank, "left");
                return await_cue(&rank, "closed");
            }
            await_cue(&rank, "left");
            let closed = group.close();
            cue(&rank, "closed");
            assert_says(&assert_verdict(closed, Mismatch, &[0, 1]), &["root 0", "root 1"]);
        });
    }
}

#[test]
fn a_disagreement_on_the_last_root_fails_a_close_when_both_close_at_once() {
    for case in 0..2 * ONLY_SENDING.len() {
        let kinds = Ranks::new(2).threads(move |rank| {
            let (group, _job) = disagree(&rank, case);
            group.close().err().map(|error| error.kind())
        });
        assert!(kinds.contains(&Some(Mismatch)), "{kinds:?}");
    }
}

/// Passes on the text of each warning.
struct Warnings(mpsc::Sender<String>);

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| text += &format!("{value:?} "));
        self.0.send(text).unwrap();
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[test]
fn a_disagreement_on_the_last_root_is_logged_by_the_later_drop() {
    processes(2, &[], |rank| {
        let (sender, warnings) = mpsc::channel();
        tracing::subscriber::set_global_default(Warnings(sender)).unwrap();
        let mut group = rank.connect_blocking().unwrap();
        let mut witness = group.duplicate().unwrap();
        let called = ONLY_SENDING[0](&mut group);
        meet(&rank, "called");
        if rank.rank() == 0 {
            return;
        }
        // This fails once the goodbye has come.
        failure(witness.recv::<u8>(0, 0));
        drop(group);
        let report = called.err().map(|error| error.to_string()).or(warnings.try_recv().ok());
        let report = report.expect("neither the call nor the drop has reported it");
        assert!(report.contains("root 0") && report.contains("root 1"), "{report}");
    });
}
