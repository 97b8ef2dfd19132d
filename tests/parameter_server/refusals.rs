//! Pushes that one server of several refuses.

use allhands::ErrorKind::Argument;
use allhands::parameter_server::Outcome::Counted;

use super::*;

#[test]
fn a_push_that_one_server_refuses_is_applied_on_none() {
    for mode in [Mode::Synchronous, ASYNCHRONOUS, quorum(1, 1, PATIENCE)] {
        let job = Job::with(2, 1, |server| server.max_rows(100)).unwrap();
        let mut table = job.worker(0).sparse(&adder(mode), 1).unwrap();
        let ids = Vec::from_iter(0..200);
        // More often than a round lets a worker try.
        for _ in 0..6 {
            fails(table.push_rows(0, &ids, &[100.0; 200], 1.0), Argument, "max_rows");
        }
        let receipt = table.push_rows(0, &ids[..8], &[1.0; 8], 1.0).unwrap();
        assert_eq!((receipt.outcome, receipt.version), (Counted, 1), "{mode:?}");
        assert_eq!(rows(&table, 1, &ids[..8]), [1.0; 8], "{mode:?}");
    }
}

#[test]
fn a_refused_push_leaves_no_rows_and_holds_no_room() {
    let job = Job::with(2, 1, |server| server.max_rows(100)).unwrap();
    let mut table = job.worker(0).sparse(&adder(ASYNCHRONOUS), 1).unwrap();
    fails(table.push_rows(0, &Vec::from_iter(0..200), &[1.0; 200], 1.0), Argument, "max_rows");
    let made = (1000..2000).filter(|id| table.pull_rows(0, &[*id], &mut [0.0]).is_ok());
    assert_eq!(made.count(), 200);
}

#[test]
fn workers_that_push_the_same_new_rows_need_room_for_them_once() {
    let job = Job::with(2, 3, |server| server.max_rows(100)).unwrap();
    let mut tables =
        [0, 1, 2].map(|id| job.worker(id).sparse(&adder(Mode::Synchronous), 1).unwrap());
    let ids = Vec::from_iter(0..150);
    for table in &mut tables {
        table.push_rows(0, &ids, &[1.0; 150], 1.0).unwrap();
    }
    assert_eq!(rows(&tables[0], 1, &ids), [3.0; 150]);
}
