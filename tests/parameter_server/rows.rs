//! Reading, setting, deleting, listing and expiring rows, and readers.

use allhands::ErrorKind::Argument;

use super::*;

fn read(table: &SparseTable, at_least: u64, ids: &[u64]) -> Vec<f32> {
    let mut values = vec![f32::NAN; ids.len() * table.width()];
    table.read_rows(at_least, ids, &mut values).unwrap();
    values
}

#[test]
fn reading_gives_the_first_values_of_a_row_and_does_not_make_it() {
    let job = Job::start(2, 1);
    let mut table = job.worker(0).sparse(&adder(Mode::Synchronous).uniform(1.0, 3), 2).unwrap();
    table.push_rows(0, &[1], &[1.0; 2], 1.0).unwrap();
    let seen = read(&table, 1, &[2, 1, 3, 2]);
    assert_eq!(listed(&table, 1), [1]);
    assert_eq!(seen, rows(&table, 1, &[2, 1, 3, 2]));
    assert_eq!(listed(&table, 1), [1, 2, 3]);
}

#[test]
fn a_reader_that_pulls_a_million_unknown_ids_adds_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let job = Job::with(2, 1, |server| server.checkpoints(folder.path()).max_rows(10)).unwrap();
    let worker = job.worker(0);
    let mut table = worker.sparse(&adder(Mode::Synchronous).constant(0.5), 1).unwrap();
    table.push_rows(0, &[7], &[1.0], 1.0).unwrap();
    let saved_bytes = || {
        worker.checkpoint("a").unwrap();
        let files = checkpoints::files(folder.path());
        files.iter().map(|path| path.metadata().unwrap().len()).sum::<u64>()
    };
    let before = saved_bytes();
    let (seen, ids) = (job.reader().sparse("t").unwrap(), Vec::from_iter(7..1_000_008));
    let pulled = rows(&seen, 1, &ids);
    assert!(pulled[0] == 1.5 && pulled[1..].iter().all(|value| *value == 0.5));
    assert_eq!(seen.prefetch(1, vec![8, 7]).wait().unwrap().values, [0.5, 1.5]);
    assert_eq!((listed(&seen, 1), saved_bytes()), (vec![7], before));
}

#[test]
fn readers_come_and_go_unnoticed_and_can_change_nothing() {
    for mode in [Mode::Synchronous, ASYNCHRONOUS, quorum(1, 1, PATIENCE)] {
        let job = Job::start(3, 1);
        let (worker, reader) = (job.worker(0), job.reader());
        fails(reader.dense("t"), Argument, "no such table");
        let mut table = worker.dense(&adder(mode), LONG).unwrap();
        let _rows = worker.sparse(&Declaration::new("rows", Update::add()), 1).unwrap();
        fails(reader.sparse("t"), Argument, "it is dense");
        let (mut seen, mut rows) = (reader.dense("t").unwrap(), reader.sparse("rows").unwrap());
        fails(seen.push(0, &[9.0; LONG], 1.0), Argument, "a reader cannot");
        fails(seen.change_update(0, Update::add()), Argument, "a reader cannot");
        fails(rows.set_rows(0, &[1], &[1.0]), Argument, "a reader cannot");
        fails(rows.delete_rows(0, &[1]), Argument, "a reader cannot");
        for step in 0..2 {
            table.push(step, &[1.0; LONG], 1.0).unwrap();
            let passing = job.reader().dense("t").unwrap();
            assert_eq!(values(&passing, step + 1), [step as f32 + 1.0; LONG]);
        }
        worker.complete().unwrap();
        job.servers.iter().for_each(|server| server.finished().unwrap());
    }
}

#[test]
fn a_row_that_is_set_or_deleted_loses_its_state() {
    for mode in [Mode::Synchronous, ASYNCHRONOUS, quorum(1, 1, PATIENCE)] {
        let job = Job::start(3, 1);
        let declared = Declaration::new("t", Update::adagrad(1.0)).mode(mode).constant(5.0);
        let (mut table, ids) = (job.worker(0).sparse(&declared, 1).unwrap(), [1, 2, 3, 4]);
        table.push_rows(0, &ids[..3], &[3.0; 3], 1.0).unwrap();
        table.set_rows(1, &[1, 4, 1], &[0.0, 20.0, 10.0]).unwrap();
        table.delete_rows(1, &[2, 99, 2]).unwrap();
        assert_eq!(listed(&table, 1), [1, 3, 4]);
        table.push_rows(1, &ids, &[4.0; 4], 1.0).unwrap();
        assert_close(&rows(&table, 2, &ids), &[9.0, 4.0, 4.0 - 4.0 / 5.0, 19.0]);
        fails(table.set_rows(2, &[1], &[]), Argument, "0 values, but must have 1");
    }
}

#[test]
fn a_setting_that_one_server_refuses_is_made_on_none_and_deleting_makes_room() {
    let job = Job::with(2, 1, |server| server.max_rows(100)).unwrap();
    let mut table = job.worker(0).sparse(&adder(Mode::Synchronous), 1).unwrap();
    fails(table.set_rows(0, &Vec::from_iter(0..200), &[1.0; 200]), Argument, "max_rows");
    assert_eq!(listed(&table, 0), [0; 0]);
    for first in [0, 1000, 2000] {
        let ids = Vec::from_iter(first..first + 150);
        table.set_rows(0, &ids, &[1.0; 150]).unwrap();
        table.delete_rows(0, &ids).unwrap();
    }
}

#[test]
fn a_push_that_waits_for_its_step_lands_on_its_own_rows_though_they_are_deleted() {
    let job = Job::start(1, 2);
    let [mut a, mut b] =
        [0, 1].map(|id| job.worker(id).sparse(&adder(Mode::Synchronous), 1).unwrap());
    a.set_rows(0, &[1, 2], &[10.0, 20.0]).unwrap();
    a.push_rows(0, &[1, 2], &[1.0, 2.0], 1.0).unwrap();
    b.delete_rows(0, &[1]).unwrap();
    b.set_rows(0, &[3], &[30.0]).unwrap();
    b.push_rows(0, &[], &[], 1.0).unwrap();
    assert_eq!(rows(&a, 1, &[1, 2, 3]), [1.0, 22.0, 30.0]);
}

#[test]
fn pages_hold_each_lasting_row_once_while_others_come_and_go() {
    let job = Job::start(3, 1);
    let mut table = job.worker(0).sparse(&adder(Mode::Synchronous), 1).unwrap();
    rows(&table, 0, &Vec::from_iter(0..1000));
    let (mut seen, mut cursor, mut gone) = (Vec::<u64>::new(), Some(0), 0);
    while let Some(at) = cursor {
        let page = table.list_rows(0, at, 64).unwrap();
        assert!(page.ids.len() == 64 || page.next.is_none());
        seen.extend(page.ids.iter().filter(|id| (500..1000).contains(*id)));
        table.delete_rows(0, &Vec::from_iter(gone..gone + 20)).unwrap();
        rows(&table, 0, &Vec::from_iter(5000 + gone..5010 + gone));
        (cursor, gone) = (page.next, gone + 20);
    }
    seen.sort_unstable();
    assert_eq!(seen, Vec::from_iter(500..1000_u64));
    fails(table.list_rows(0, 0, 0), Argument, "limit");
    fails(table.list_rows(0, u64::MAX, 1), Argument, "cursor");
}

#[test]
fn a_row_expires_when_no_push_has_touched_it_for_so_many_steps() {
    for mode in [Mode::Synchronous, ASYNCHRONOUS, quorum(1, 1, PATIENCE)] {
        let job = Job::start(2, 1);
        let mut table = job.worker(0).sparse(&adder(mode).expire_after(2), 1).unwrap();
        rows(&table, 0, &[9]);
        let steps: [(&[u64], &[u64]); 5] =
            [(&[1, 2], &[1, 2, 9]), (&[2], &[1, 2]), (&[], &[2]), (&[1], &[1]), (&[], &[1])];
        for (step, (pushed, left)) in (0..).zip(steps) {
            // A pull does not keep a row.
            rows(&table, step, &listed(&table, step));
            table.push_rows(step, pushed, &vec![1.0; pushed.len()], 1.0).unwrap();
            assert_eq!(listed(&table, step + 1), left, "{mode:?} after step {step}");
        }
        assert_eq!(read(&table, 5, &[1, 2]), [1.0, 0.0]);
    }
    let job = Job::start(1, 1);
    let worker = job.worker(0);
    fails(worker.dense(&adder(ASYNCHRONOUS).expire_after(1), 1), Argument, "only rows");
    fails(worker.sparse(&adder(ASYNCHRONOUS).expire_after(0), 1), Argument, "after 0 steps");
}

#[test]
fn values_that_are_not_finite_are_refused_on_all_servers_unless_they_are_allowed() {
    let job = Job::start(3, 1);
    let worker = job.worker(0);
    let mut dense = worker.dense(&adder(Mode::Synchronous), LONG).unwrap();
    let mut sparse = worker.sparse(&Declaration::new("rows", Update::add()), 2).unwrap();
    let ids = Vec::from_iter(100..120);
    for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        let mut gradient = [9.0; LONG];
        gradient[LONG - 1] = bad;
        fails(dense.push(0, &gradient, 1.0), Argument, format!("value {} is {bad}", LONG - 1));
        fails(sparse.push_rows(0, &ids, &gradient[LONG - 40..], 1.0), Argument, "row 119");
        fails(sparse.set_rows(0, &ids, &gradient[LONG - 40..]), Argument, "row 119");
        fails(
            worker.dense_from(&Declaration::new("given", Update::add()), &[bad]),
            Argument,
            "value 0",
        );
    }
    dense.push(0, &[1.0; LONG], 1.0).unwrap();
    assert_eq!((values(&dense, 1), listed(&sparse, 0)), (vec![1.0; LONG], vec![]));
    sparse.push_rows(0, &[1, 2], &[f32::MAX, f32::MIN, 1e-45, -0.0], 1.0).unwrap();

    let mut lax =
        worker.dense(&Declaration::new("lax", Update::add()).allow_non_finite(), 1).unwrap();
    lax.push(0, &[f32::INFINITY], 1.0).unwrap();
    assert_eq!(values(&lax, 1), [f32::INFINITY]);
}
