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
    over_tcp(rank).secret(SECRET).encrypt(false)
}

#[test]
fn a_blank_secret_is_an_error_in_code_and_in_the_variable() {
    let body = |rank: Rank| {
        for builder in [rank.builder(), rank.builder().secret(" \n")] {
            let error = connect(builder, &rank).unwrap_err();
            assert_says(&error, Setting, &["ALLHANDS_SECRET is blank"]);
        }
        let error = Worker::builder(0).open(rank.store()).unwrap_err();
        assert_says(&error, Setting, &["ALLHANDS_SECRET is blank"]);
        connect(rank.builder().secret(SECRET), &rank).unwrap();
    };
    Ranks::new(1).supervise(body, |launcher| {
        assert!(launcher.env("ALLHANDS_SECRET", "").start(0).wait().success());
    });
}

#[test]
fn a_rank_that_disagrees_is_told_how_and_never_falls_back() {
    let words = ["it has ALLHANDS_ENCRYPT on and we have ALLHANDS_ENCRYPT off"];
    assert_says(&refused(encrypted, plain), Setting, &words);
    let words = ["it has ALLHANDS_ENCRYPT off and we have ALLHANDS_ENCRYPT on"];
    assert_says(&refused(plain, encrypted), Setting, &words);
    let guess = |rank: &Rank| encrypted(rank).secret("wrong pony");
    assert_says(&refused(encrypted, guess), Setting, &["ALLHANDS_SECRET differs"]);
}

#[test]
fn rank_0_says_whom_it_turned_away() {
    let knock =
        |rank: &Rank| drop(connect(plain(rank).connect_timeout(Duration::from_secs(5)), rank));
    when_rank_0_gives_up(encrypted, Duration::from_secs(1), knock, |error| {
        let cause = "rank 1 never came; a process at 127.0.0.1 was turned away: it has ALLHANDS_ENCRYPT off";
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
