//! Connections that do not belong to the job.

use crate::harness::{
    Member, assert_pass, assert_says, failure, listeners, processes, start_ready, supervise,
};
use crate::support::{await_cue, cue, cued, eventually, meet, memory};
use allhands::{
    Op,
    testing::{Rank, Ranks},
};
use socket2::SockRef;
use std::{
    env,
    io::{
        ErrorKind::{TimedOut, WouldBlock},
        Read, Write,
    },
    net::TcpStream,
    thread,
    time::Duration,
};

/// Sends noise to this process's own listener, and returns the connections that stay silent.
fn pester() -> Vec<TcpStream> {
    eventually("a listener", || !listeners().is_empty());
    let address = listeners()[0];
    let dial = || TcpStream::connect(address).unwrap();
    for _ in 0..20 {
        for noise in [
            &b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nUser-Agent: kube-probe/1.30\r\n\r\n"[..],
            &[0xFF; 64],
        ] {
            let mut stream = dial();
            stream.set_read_timeout(Some(Duration::from_secs(60))).unwrap();
            let _ = stream.write_all(noise);
            let end = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
            assert!(!matches!(end, Err(WouldBlock | TimedOut)), "the connection was kept");
        }
        SockRef::from(&dial()).set_linger(Some(Duration::ZERO)).unwrap();
    }
    (0..300).map(|_| dial()).collect()
}

#[test]
fn noise_at_a_listener_is_dropped_and_holds_nobody_up() {
    processes(3, &[], |rank| {
        crate::support::limit_descriptors(None);
        let (mut group, _silent) = thread::scope(|scope| {
            let noise = (rank.rank() < 2).then(|| {
                scope.spawn(|| {
                    let silent = pester();
                    cue(&rank, &format!("pestered-{}", rank.rank()));
                    silent
                })
            });
            if rank.rank() == 2 {
                await_cue(&rank, "pestered-0");
            }
            (Member::of(&rank), noise.map(|noise| noise.join().unwrap()))
        });
        group.assert_works();
        let before = memory("/proc/self/status", "VmRSS");
        for _ in 0..3 {
            let _silent = pester();
            group.assert_works();
        }
        assert!(memory("/proc/self/status", "VmRSS") < before + (8 << 20));
        meet(&rank, "done");
    });
}

#[test]
fn a_restarted_worker_stays_out_of_the_running_job() {
    let body = |rank: Rank| {
        if env::var_os("RESTARTED").is_some() {
            failure(
                rank.builder()
                    .connect_timeout(Duration::from_secs(1))
                    .blocking()
                    .connect(rank.store()),
            );
            return;
        }
        let mut group = Member::of(&rank);
        println!("ready");
        while !call!(group.allreduce_one(cued(&rank, "finish"), Op::Or)).unwrap() {
            group.assert_works();
            thread::sleep(Duration::from_millis(10));
        }
    };
    supervise(3, body, |launcher| {
        let mut ranks = start_ready(launcher);
        assert!(launcher.env("RESTARTED", "1").start(2).wait().success());
        cue(&launcher.rank(0), "finish");
        assert_pass(&mut ranks, &[]);
    });
}

#[test]
fn only_ranks_that_know_the_secret_get_in() {
    const SECRET: &str = "correct horse";
    Ranks::new(2).threads(|rank| {
        if rank.rank() == 1 {
            for guess in [rank.builder().secret("wrong pony"), rank.builder()] {
                let error = failure(
                    guess.connect_timeout(Duration::from_secs(2)).blocking().connect(rank.store()),
                );
                assert_says(&error, &["ALLHANDS_SECRET"]);
                assert!(!format!("{error} {error:?}").contains("pony"));
            }
        }
        let builder = rank.builder().secret(SECRET);
        assert!(!format!("{builder:?}").contains(SECRET));
        let mut group = Member::built(builder, &rank);
        group.assert_works();
        group.duplicate().assert_works();
    });
}

#[test]
fn a_rank_with_a_secret_does_not_join_a_rank_0_without_one() {
    let errors = Ranks::new(2).threads(|rank| {
        let builder = rank.builder().connect_timeout(Duration::from_secs(2));
        let builder = if rank.rank() == 1 { builder.secret("correct horse") } else { builder };
        failure(builder.blocking().connect(rank.store()))
    });
    assert_says(&errors[1], &["ALLHANDS_SECRET"]);
}
