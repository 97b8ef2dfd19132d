//! The report that a group gives of itself.

use std::time::Duration;

use allhands::stragglers::Report;
use allhands::testing::{Rank, Ranks, block_on};
use allhands::{Op::Sum, Transport, blocking};

use crate::{STEPS, counts, run_with_a_late_rank};

fn counting(rank: &Rank) -> blocking::Group {
    rank.builder().stragglers(true).blocking().connect(rank.store()).unwrap()
}

/// Runs `body` on every rank, and gives the report, which must be the same on all.
fn report_after(size: usize, body: fn(&mut blocking::Group)) -> Report {
    let mut reports = Ranks::new(size).threads(move |rank| {
        let mut group = counting(&rank);
        body(&mut group);
        group.stragglers().unwrap()
    });
    reports.dedup();
    assert_eq!(reports.len(), 1, "the ranks disagree: {reports:#?}");
    reports.remove(0)
}

fn names_the_late_process(transport: Transport) {
    for (size, late) in [(2, 0), (5, 3), (8, 7)] {
        Ranks::new(size).processes(|rank| {
            let builder = rank.builder().transport(transport).stragglers(true);
            let mut group = builder.blocking().connect(rank.store()).unwrap();
            for length in [1, 1 << 18] {
                run_with_a_late_rank(&mut group, late, length);
                let report = group.stragglers().unwrap();
                assert_eq!(report.slowest(), Some(late), "{length} elements:\n{report}");
                assert_eq!(counts(&report), [("gradients", STEPS - 1)]);
                group.reset_stragglers().unwrap();
            }
        });
    }
}

#[test]
fn a_late_process_is_named_over_shared_memory() {
    names_the_late_process(Transport::Auto);
}

#[test]
fn a_late_process_is_named_over_tcp() {
    names_the_late_process(Transport::Tcp);
}

#[test]
fn unlabelled_calls_go_by_operation_and_only_synchronising_calls_count() {
    let report = report_after(3, |group| {
        for _ in 0..4 {
            group.label("lasts one call").broadcast(&mut [0_u8], 0).unwrap();
            group.barrier().unwrap();
            group.label("load").barrier().unwrap();
            group.allreduce_one(1_u32, Sum).unwrap();
            group.allreduce(&mut [1_f32; 3], Sum).unwrap();
            group.label("not timed").stragglers().unwrap();
        }
    });
    assert_eq!(counts(&report), [("allreduce", 7), ("barrier", 3), ("load", 3)]);
}

#[test]
fn ranks_that_label_differently_go_through_many_batches_with_the_right_results() {
    let reports = Ranks::new(3).threads(|rank| {
        let builder = rank.builder().stragglers(true).check_labels(false);
        let group = &mut builder.blocking().connect(rank.store()).unwrap();
        for step in 0..9000_u64 {
            match group.rank() {
                0 => group.label(["even", "odd"][step as usize % 2]),
                1 => group.label(format!("step {step}").leak()),
                _ => group,
            };
            assert_eq!(group.allreduce_one(step, Sum).unwrap(), 3 * step);
        }
        group.stragglers().unwrap()
    });
    for report in reports {
        assert_eq!(counts(&report), [("even", 4499), ("odd", 4499)]);
    }
}

#[test]
fn a_call_that_one_rank_gets_wrong_and_repeats_is_counted_once() {
    let report = report_after(2, |group| {
        for _ in 0..3 {
            if group.rank() == 1 {
                group.allreduce_into(&[1_u8; 2], &mut [0; 3], Sum).unwrap_err();
            }
            group.allreduce_into(&[1_u8; 2], &mut [0; 2], Sum).unwrap();
        }
    });
    assert_eq!(counts(&report), [("allreduce", 2)]);
}

#[test]
fn a_reset_forgets_everything() {
    let report = report_after(2, |group| {
        (0..5).for_each(|_| group.record_duration("compute", Duration::ZERO).unwrap());
        group.reset_stragglers().unwrap();
    });
    assert_eq!(report, Report::default());
}

#[test]
fn a_group_of_one_has_no_stragglers() {
    let report = report_after(1, |group| (0..5000).for_each(|_| group.barrier().unwrap()));
    assert_eq!((counts(&report), report.slowest()), (vec![], None));
}

#[test]
fn without_the_setting_only_reported_durations_are_kept() {
    Ranks::new(3).threads(|rank| {
        block_on(async {
            let mut group = rank.connect().await.unwrap();
            let text = group.stragglers().await.unwrap().to_string();
            assert!(text.contains("ALLHANDS_STRAGGLERS=1"), "{text}");

            for step in 0..21 {
                let took = Duration::from_millis([10, 40 + step, 40 + step][rank.rank()]);
                group.record_duration("compute", took).await.unwrap();
            }
            let report = group.stragglers().await.unwrap();
            assert_eq!((counts(&report), report.slowest()), (vec![], Some(1)));
            let row = &report.durations[0].ranks[0];
            assert_eq!([row.mean, row.least, row.most], [40, 30, 50].map(Duration::from_millis));
        })
    });
}
