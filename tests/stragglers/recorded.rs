//! The report and the timeline that are made from the ranks' files.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::{Duration, Instant};

use allhands::internal::recording;
use allhands::stragglers::Report;
use allhands::testing::{Launcher, Process, Rank, Ranks};
use serde_json::Value;

use crate::{STEPS, counts, run_with_a_late_rank, support::meet};

/// Runs `body` in processes that record their calls, and lets `judge` look at the folder.
fn record(size: usize, body: impl FnOnce(Rank) + Send, judge: fn(&Path, &mut [Process])) {
    Ranks::new(size).supervise(body, |launcher: &mut Launcher| {
        let folder = launcher.rank(0).folder().join("calls");
        std::fs::create_dir(&folder).unwrap();
        judge(&folder, &mut launcher.env("ALLHANDS_RECORD", &folder).start_all());
    });
}

fn all_succeed(processes: &mut [Process]) {
    processes.iter_mut().for_each(|process| assert!(process.wait().success()));
}

/// The names of each row's slices.
fn rows(folder: &Path) -> Vec<Vec<String>> {
    let mut text = Vec::new();
    recording::trace(folder, &mut text).unwrap();
    let trace: Value = serde_json::from_slice(&text).unwrap();
    let mut rows = BTreeMap::<_, Vec<_>>::new();
    for slice in trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X")
    {
        rows.entry(slice["pid"].as_u64()).or_default().push(slice["name"].as_str().unwrap().into());
    }
    rows.into_values().collect()
}

#[test]
fn records_and_the_folders_that_we_make_are_private() {
    use std::os::unix::fs::MetadataExt;
    let body = |rank: Rank| rank.connect_blocking().unwrap().barrier().unwrap();
    Ranks::new(2).supervise(body, |launcher| {
        let folder = &*launcher.rank(0).folder().join("calls");
        all_succeed(&mut launcher.env("ALLHANDS_RECORD", folder).start_all());
        let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
        let files = folder.read_dir().unwrap().map(|entry| mode(&entry.unwrap().path()));
        assert_eq!(files.collect::<Vec<_>>(), [0o600; 2]);
        assert_eq!([folder, folder.parent().unwrap()].map(mode), [0o700; 2]);
    });
}

#[test]
fn a_finished_job_leaves_every_call_and_names_its_late_rank() {
    let body = |rank: Rank| run_with_a_late_rank(&mut rank.connect_blocking().unwrap(), 1, 100);
    record(3, body, |folder, processes| {
        all_succeed(processes);
        let report = recording::report(folder).unwrap();
        assert_eq!((report.slowest(), counts(&report)), (Some(1), vec![("gradients", STEPS - 1)]));
        assert_eq!(rows(folder), [["gradients"; STEPS as usize]; 3]);
    });
}

#[test]
fn a_job_that_is_killed_keeps_its_calls_and_shows_who_was_waiting() {
    let body = |rank: Rank| {
        let mut group = rank.connect_blocking().unwrap();
        run_with_a_late_rank(&mut group, 2, 100);
        while rank.rank() == 2 {
            std::thread::park();
        }
        group.barrier().unwrap_err();
    };
    record(3, body, |folder, processes| {
        let last =
            || Vec::from_iter(rows(folder).iter().map(|row| row.get(STEPS as usize).cloned()));
        let deadline = Instant::now() + Duration::from_secs(60);
        let waiting = Some("unfinished call".to_owned());
        while last() != [waiting.clone(), waiting.clone(), None] {
            assert!(Instant::now() < deadline, "{:?}", rows(folder));
            std::thread::sleep(Duration::from_millis(50));
        }
        processes[2].kill();
        all_succeed(&mut processes[..2]);
        let failed = Some("barrier (failed)".to_owned());
        assert_eq!(last(), [failed.clone(), failed, None]);
        assert_eq!(recording::report(folder).unwrap().slowest(), Some(2));
    });
}

#[test]
fn a_late_process_keeps_its_first_rank_in_the_report_after_a_shrink() {
    let body = |rank: Rank| {
        let mut group = rank.builder().stragglers(true).blocking().connect(rank.store()).unwrap();
        meet(&rank, "formed");
        if rank.rank() == 0 {
            std::process::exit(0);
        }
        group.barrier().unwrap_err();
        group.shrink().unwrap();
        run_with_a_late_rank(&mut group, 1, 100);
        assert_eq!(group.stragglers().unwrap().slowest(), Some(1));
    };
    record(3, body, |folder, processes| {
        all_succeed(processes);
        assert_eq!(recording::report(folder).unwrap().slowest(), Some(2));
    });
}

#[test]
fn a_late_process_in_a_split_is_named_by_its_rank_in_the_job() {
    let body = |rank: Rank| {
        let mut whole = rank.connect_blocking().unwrap();
        let mut half = whole.split(rank.rank() as u64 % 2, 0).unwrap();
        if rank.rank() % 2 == 1 {
            run_with_a_late_rank(&mut half, 1, 100);
        }
    };
    record(4, body, |folder, processes| {
        all_succeed(processes);
        let report = recording::report(folder).unwrap();
        assert_eq!(counts(&report), [("gradients among ranks 1, 3", STEPS - 1)]);
        assert_eq!(report.slowest(), Some(3));
    });
}

fn pause(milliseconds: u64) {
    std::thread::sleep(Duration::from_millis(milliseconds));
}

fn flagged(report: &Report) -> BTreeSet<usize> {
    let rows =
        report.arrivals.iter().flat_map(|table| &table.ranks).map(|row| (row.rank, row.flagged));
    let rows = rows.chain(report.messages.iter().map(|row| (row.rank, row.flagged)));
    rows.filter_map(|(rank, flagged)| flagged.then_some(rank)).collect()
}

/// The share of the job's time that the report's last sentence gives.
fn percent(report: &Report) -> u32 {
    report
        .to_string()
        .rsplit_once("it took ")
        .unwrap()
        .1
        .split_once('%')
        .unwrap()
        .0
        .parse()
        .unwrap()
}

#[test]
fn in_a_grid_a_rank_that_only_waits_for_the_slow_one_is_not_marked() {
    let body = |rank: Rank| {
        let mut whole = rank.builder().stragglers(true).blocking().connect(rank.store()).unwrap();
        let me = rank.rank();
        let [mut row, mut column] =
            [me / 2, me % 2].map(|colour| whole.split(colour as u64, 0).unwrap());
        for _ in 0..STEPS {
            pause(if me == 2 { 200 } else { 100 });
            row.label("tp").barrier().unwrap();
            column.label("dp").barrier().unwrap();
        }
        let report = column.stragglers().unwrap();
        assert_eq!(report.slowest(), me.is_multiple_of(2).then_some(1), "{report}");
    };
    record(4, body, |folder, processes| {
        all_succeed(processes);
        let report = recording::report(folder).unwrap();
        assert!(report.slowest() == Some(2) && !flagged(&report).contains(&3), "{report}");
        assert!((25..75).contains(&percent(&report)), "{report}");
    });
}

#[test]
fn the_slow_head_of_a_pipeline_is_named_by_its_messages() {
    let body = |rank: Rank| {
        let mut group = rank.builder().stragglers(true).blocking().connect(rank.store()).unwrap();
        let me = rank.rank();
        for _ in 0..2 * STEPS {
            if me == 0 {
                pause(50)
            } else {
                drop(group.recv::<u8>(me - 1, 0).unwrap())
            }
            if me < 2 {
                group.send(&[1_u8], me + 1, 0).unwrap();
            }
        }
        assert_eq!(group.stragglers().unwrap().slowest(), Some(0));
    };
    record(3, body, |folder, processes| {
        all_succeed(processes);
        let report = recording::report(folder).unwrap();
        assert_eq!((report.slowest(), flagged(&report)), (Some(0), [0].into()), "{report}");
    });
}

#[test]
fn started_calls_keep_their_labels() {
    let body = |rank: Rank| {
        let mut group = rank.connect_blocking().unwrap();
        for _ in 0..STEPS {
            pause(50 * rank.rank() as u64);
            group
                .label("bucket")
                .start_allreduce(vec![1_u32], allhands::Op::Sum)
                .unwrap()
                .wait()
                .unwrap();
        }
    };
    record(2, body, |folder, processes| {
        all_succeed(processes);
        let report = recording::report(folder).unwrap();
        assert_eq!((report.slowest(), counts(&report)), (Some(1), vec![("bucket", STEPS - 1)]));
    });
}

#[test]
fn a_job_that_hung_is_not_called_balanced() {
    let body = |rank: Rank| {
        let mut group = rank.connect_blocking().unwrap();
        (0..STEPS).for_each(|_| group.barrier().unwrap());
        match rank.rank() {
            0 => drop(group.label("dp").barrier()),
            1 => drop(group.recv::<u8>(2, 5)),
            _ => crate::support::stay(),
        }
    };
    record(3, body, |folder, processes| {
        let report = || recording::report(folder).unwrap();
        crate::support::eventually("both waits", || report().unfinished.len() == 2);
        processes.iter_mut().for_each(Process::kill);
        let text = report().to_string();
        assert_eq!(report().slowest(), Some(2), "{text}");
        let said = ["barrier #23 \"dp\"", "recv (tag 5)", "waiting for rank 2."];
        assert!(
            said.iter().all(|words| text.contains(words)) && !text.contains("balanced"),
            "{text}"
        );
    });
}
