//! Ranks that ask for encryption by halves, or that disagree.

use crate::{SECRET, assert_says, connect, encrypted, over_tcp, refused, when_rank_0_gives_up};
use allhands::{
    ErrorKind::Setting,
    parameter_server::{
        Declaration, Update,
        blocking::{Server, Worker},
    },
    rendezvous::MemoryStore,
    testing::{Rank, Ranks},
};
use std::time::Duration;

fn plain(rank: &Rank) -> allhands::Builder {
    over_tcp(rank).secret(SECRET)
}

#[test]
fn encryption_needs_a_secret() {
    Ranks::new(2).threads(|rank| {
        for builder in [over_tcp(&rank), over_tcp(&rank).secret(" ")] {
            let error = connect(builder.encrypt(true), &rank).unwrap_err();
            assert_says(&error, Setting, &["ALLHANDS_ENCRYPT needs", "ALLHANDS_SECRET"]);
        }
    });
}

#[test]
fn a_rank_that_disagrees_is_told_how_and_never_falls_back() {
    let words = ["it has ALLHANDS_ENCRYPT on and we do not encrypt"];
    assert_says(&refused(encrypted, plain), Setting, &words);
    let words = ["it does not encrypt and we have ALLHANDS_ENCRYPT on"];
    assert_says(&refused(plain, encrypted), Setting, &words);
    let guess = |rank: &Rank| encrypted(rank).secret("wrong pony");
    assert_says(&refused(encrypted, guess), Setting, &["ALLHANDS_SECRET differs"]);
}

#[test]
fn rank_0_says_whom_it_turned_away() {
    let knock =
        |rank: &Rank| drop(connect(plain(rank).connect_timeout(Duration::from_secs(5)), rank));
    when_rank_0_gives_up(encrypted, Duration::from_secs(1), knock, |error| {
        let cause =
            "rank 1 never came; a process at 127.0.0.1 was turned away: it does not encrypt";
        error.to_string().contains(cause)
    });
}

#[test]
fn a_worker_that_disagrees_with_its_server_is_told_how() {
    for on in [true, false] {
        let store = MemoryStore::new();
        let server = Server::builder(0, 1).workers(1).secret(SECRET).encrypt(on).interface("lo");
        let _server = server.start(store.clone()).unwrap();
        let worker = Worker::builder(0).secret(SECRET).encrypt(!on).open(store).unwrap();
        let error = worker.dense(&Declaration::new("t", Update::add()), 1).unwrap_err();
        assert_says(&error, allhands::ErrorKind::Connect, &["server 0", "ALLHANDS_ENCRYPT"]);
    }
}

#[test]
fn a_certificate_with_no_key_does_not_leave_a_job_in_the_clear() {
    let body = |rank: Rank| {
        let error = rank.connect_blocking().unwrap_err();
        assert_says(&error, Setting, &["ALLHANDS_TLS_CERT needs ALLHANDS_TLS_KEY"]);
        let error = connect(rank.builder().encrypt(false), &rank).unwrap_err();
        assert_says(&error, Setting, &["ALLHANDS_TLS_CERT", "ALLHANDS_ENCRYPT is off"]);
    };
    Ranks::new(1).supervise(body, |launcher| {
        assert!(launcher.env("ALLHANDS_TLS_CERT", "rank.pem").start(0).wait().success());
    });
}
