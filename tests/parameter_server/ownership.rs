//! Whose a checkpoint is: who may resume it, replace it and read it.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;
use std::sync::Barrier;
use std::thread;

use allhands::ErrorKind::Setting;
use allhands::testing::{Rank, Ranks};

use super::*;
use crate::checkpoints::{files, restore, saving};
use crate::support::{die_with_supervisor, eventually, stop};

/// A job's servers, and its one worker, which has added `amount` to the table "t".
struct Run {
    worker: Worker,
    _job: Job,
}

impl Run {
    fn new(
        folder: &Path,
        name: &str,
        amount: f32,
        set: fn(ServerBuilder) -> ServerBuilder,
    ) -> Self {
        let job = Job::with(2, 1, |it| set(it.job(name).checkpoints(folder))).unwrap();
        let worker = job.open(worker(0).job(name));
        worker.dense(&adder(ASYNCHRONOUS), LONG).unwrap().push(0, &[amount; LONG], 1.0).unwrap();
        Self { worker, _job: job }
    }

    fn save(&self, name: &str) -> allhands::Result<()> {
        self.worker.checkpoint(name).map(drop)
    }
}

/// The one value that all of the table "t" has in a checkpoint.
#[track_caller]
fn saved(folder: &Path, name: &str) -> f32 {
    let job = restore(folder, name, 1).unwrap();
    let values = values(&job.reader().dense("t").unwrap(), 0);
    assert!(values.iter().all(|value| *value == values[0]));
    values[0]
}

const NOT_OURS: &str = "neither saved nor restored";

#[test]
fn a_save_replaces_only_what_its_run_saved_or_restored_unless_it_is_asked_to() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let first = Run::new(folder, "job", 100.0, |it| it);
    ["a", "b", "a"].iter().for_each(|name| first.save(name).unwrap());

    fails(Run::new(folder, "job", 1.0, |it| it).save("a"), Setting, "overwrite_checkpoints");
    assert_eq!(saved(folder, "a"), 100.0);

    let branch = Run::new(folder, "job", 1.0, |it| it.restore("a"));
    branch.save("a").unwrap();
    fails(branch.save("b"), Setting, NOT_OURS);
    fails(first.save("a"), Setting, NOT_OURS);
    assert_eq!([saved(folder, "a"), saved(folder, "b")], [101.0, 100.0]);

    Run::new(folder, "other", 7.0, |it| it.overwrite_checkpoints()).save("a").unwrap();
    assert_eq!(saved(folder, "a"), 7.0);

    // A damaged checkpoint, or one of a later format, may still be worth something to its owner.
    fs::write(folder.join("b/manifest.json"), r#"{"format": 99}"#).unwrap();
    fails(branch.save("b"), Setting, NOT_OURS);
    Run::new(folder, "job", 8.0, |it| it.overwrite_checkpoints()).save("b").unwrap();
    assert_eq!((saved(folder, "b"), files(&folder.join("b")).len()), (8.0, 3));
}

#[test]
fn a_run_that_is_resumed_keeps_all_its_names_and_gains_no_others() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let resume = || Run::new(folder, "job", 1.0, |it| it.restore_if_saved("latest"));
    Run::new(folder, "job", 50.0, |it| it).save("of-another-run").unwrap();
    for names in [&["latest", "best"][..], &["latest"], &["best"]] {
        let run = resume();
        names.iter().for_each(|name| run.save(name).unwrap());
        fails(run.save("of-another-run"), Setting, NOT_OURS);
    }
    assert_eq!([saved(folder, "latest"), saved(folder, "best")], [2.0, 3.0]);

    let twins = [resume(), resume()];
    twins[0].save("latest").unwrap();
    fails(twins[1].save("latest"), Setting, NOT_OURS);
}

#[test]
fn restore_if_saved_refuses_the_checkpoint_of_another_job_and_restore_takes_it_over() {
    let folder = tempfile::tempdir().unwrap();
    let resume = |name| {
        Job::with(1, 1, |it| it.job(name).checkpoints(folder.path()).restore_if_saved("latest"))
    };
    Run::new(folder.path(), "a", 1.0, |it| it).save("latest").unwrap();
    fails(resume("b"), Setting, "saved by job \"a\"");
    fails(resume("default"), Setting, "saved by job \"a\"");
    Run::new(folder.path(), "b", 1.0, |it| it.restore("latest")).save("latest").unwrap();
    resume("b").unwrap();
    fails(resume("a"), Setting, "saved by job \"b\"");
}

#[test]
fn jobs_with_no_name_differ_by_their_store_and_a_named_job_may_change_its_store() {
    for name in [None, Some("named")] {
        let folder = tempfile::tempdir().unwrap();
        let store = |store| format!("file://{}", folder.path().join(store).display());
        let resume = |store: String| {
            let builder = server(0, 1, 1).checkpoints(folder.path()).restore_if_saved("latest");
            name.into_iter().fold(builder, ServerBuilder::job).blocking().start(&*store)
        };
        let first = resume(store("a")).unwrap();
        let builder = name.into_iter().fold(worker(0), WorkerBuilder::job);
        builder.blocking().open(&*store("a")).unwrap().checkpoint("latest").unwrap();
        drop(first);
        resume(store("a")).unwrap();
        match name {
            None => drop(fails(resume(store("b")), Setting, "a job with no name")),
            Some(_) => drop(resume(store("b")).unwrap()),
        }
    }
}

/// Has two savers save under `name` at the same moment.
fn race(savers: [&Worker; 2], name: &str) -> [bool; 2] {
    let start = Barrier::new(2);
    let save = |saver: &Worker| {
        start.wait();
        let outcome = saver.checkpoint(name);
        let is_saved = outcome.is_ok();
        if !is_saved {
            fails(outcome, Setting, NOT_OURS);
        }
        is_saved
    };
    thread::scope(|scope| savers.map(|it| scope.spawn(|| save(it))).map(|it| it.join().unwrap()))
}

#[test]
fn simultaneous_saves_always_leave_a_whole_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let [a, b] = [("a", 1.0), ("b", 2.0)].map(|(job, sum)| Run::new(folder, job, sum, |it| it));
    let [c, d] = [("c", 3.0), ("d", 4.0)]
        .map(|(job, sum)| Run::new(folder, job, sum, |it| it.overwrite_checkpoints()));
    for name in (0..10).map(|trial| trial.to_string()) {
        let [a_won, b_won] = race([&a.worker, &b.worker], &name);
        assert_ne!(a_won, b_won);
        let (winner, sum) = if a_won { (&a, 1.0) } else { (&b, 2.0) };
        assert_eq!(saved(folder, &name), sum);

        assert_eq!(race([&winner.worker; 2], &name), [true; 2]);
        assert_eq!(saved(folder, &name), sum);

        assert_eq!(race([&c.worker, &d.worker], &name), [true; 2]);
        assert!([3.0, 4.0].contains(&saved(folder, &name)));
        assert_eq!(files(&folder.join(name)).len(), 3);
    }
}

/// Declares two tables and steps one, so that an aligned save waits with its claim held.
pub fn step_one_table_of_two(worker: &Worker) {
    worker.dense(&Declaration::new("behind", Update::add()), 1).unwrap();
    let ahead = Declaration::new("ahead", Update::add()).mode(quorum(1, 1, PATIENCE));
    worker.dense(&ahead, 1).unwrap().push(0, &[1.0], 1.0).unwrap();
}

pub fn await_claim(checkpoint: &Path) {
    eventually("a save holds its claim", || {
        let mut entries = fs::read_dir(checkpoint).into_iter().flatten().flatten();
        entries.any(|entry| entry.path().extension().is_some_and(|it| it == "draft"))
    });
}

#[test]
fn a_saver_that_is_killed_or_frozen_does_not_keep_its_claim() {
    let save_for_ever = |rank: Rank| {
        die_with_supervisor();
        let folder = rank.folder().join("saved");
        let own_job = (rank.rank() == 0).then(|| saving(&folder, 1));
        let saver = match &own_job {
            Some(job) => job.worker(0),
            None => worker(1).blocking().open(rank.store()).unwrap(),
        };
        step_one_table_of_two(&saver);
        saver.checkpoint_aligned(&rank.rank().to_string()).unwrap();
    };
    Ranks::new(2).supervise(save_for_ever, |launcher| {
        let (store, folder) = (launcher.rank(0).store(), launcher.rank(0).folder().join("saved"));
        let builder = server(0, 1, 2).checkpoints(&folder).liveness_timeout(Duration::from_secs(3));
        let _server = builder.blocking().start(store.clone()).unwrap();
        let survivor = worker(0).blocking().open(store).unwrap();

        let mut another_job = launcher.start(0);
        await_claim(&folder.join("0"));
        another_job.kill();
        survivor.checkpoint("0").unwrap();
        assert_eq!(files(&folder), [folder.join("0/manifest.json")]);

        let colleague = launcher.start(1);
        await_claim(&folder.join("1"));
        stop(&colleague);
        survivor.checkpoint("1").unwrap();
    });
}

#[test]
fn a_checkpoint_is_private_unless_its_folder_was_made_to_be_shared() {
    let mode = |path: &Path| path.metadata().unwrap().mode() & 0o777;
    for (made, folders, plain_files) in [
        (None, 0o700, 0o600),
        (Some(0o700), 0o700, 0o600),
        (Some(0o750), 0o750, 0o640),
        (Some(0o775), 0o775, 0o664),
        (Some(0o1777), 0o700, 0o600),
    ] {
        let outer = tempfile::tempdir().unwrap();
        fs::set_permissions(outer.path(), Permissions::from_mode(0o755)).unwrap();
        let root = outer.path().join("runs/checkpoints");
        if let Some(made) = made {
            fs::create_dir_all(&root).unwrap();
            fs::set_permissions(&root, Permissions::from_mode(made)).unwrap();
        }
        Run::new(&root, "job", 1.0, |it| it).save("a").unwrap();
        let ours = if made.is_some() { &root } else { outer.path() };
        assert_eq!(files(&root).len(), 3);
        for file in files(&root) {
            assert_eq!(mode(&file), plain_files, "{file:?}");
            for folder in file.ancestors().skip(1).take_while(|folder| *folder != ours) {
                assert_eq!(mode(folder), folders, "{folder:?}");
            }
        }
    }
}
