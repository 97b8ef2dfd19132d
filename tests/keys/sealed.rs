//! Jobs that meet through torch's own store, which is open, on hosts that share nothing.

use crate::{
    cluster::{OWNER, STRANGER, assert_fails, assert_succeeds, by_hand, on_a_cluster},
    groups::open_store,
    programs::{DATA, TRAFFIC},
};

#[test]
#[ignore = "needs root"]
fn a_sealed_job_needs_no_home_and_takes_nobody_once_it_has_formed() {
    on_a_cluster(|cluster| {
        let (_server, url) = open_store(cluster);
        let capture = cluster.capture();
        let mut ranks = Vec::from_iter(
            (0..4).map(|rank| cluster.start("torch", OWNER, rank % 2, &by_hand(&url, rank, 4))),
        );
        ranks.iter_mut().for_each(|rank| drop(rank.wait_for("trained")));
        for rank in [0, 1] {
            let mut late = cluster.start("torch", STRANGER, 1, &by_hand(&url, rank, 4));
            assert_fails(&mut late, &[&format!("rank {rank} came twice")]);
        }
        cluster.stop_programs();
        ranks.iter_mut().for_each(assert_succeeds);
        assert!(!capture.holds(DATA, TRAFFIC));
    });
}

#[test]
#[ignore = "needs root"]
fn two_claimants_of_one_rank_fail_the_job_while_it_forms() {
    on_a_cluster(|cluster| {
        let (_server, url) = open_store(cluster);
        let claims = [(OWNER, 0), (OWNER, 1), (STRANGER, 1)];
        let mut ranks =
            claims.map(|(user, rank)| cluster.start("torch", user, rank, &by_hand(&url, rank, 3)));
        ranks.iter_mut().for_each(|rank| assert_fails(rank, &["rank 1 came twice"]));
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_has_a_key_does_not_follow_a_record_to_a_sealed_job() {
    on_a_cluster(|cluster| {
        let (_server, url) = open_store(cluster);
        let _impostor = cluster.start("torch", STRANGER, 0, &by_hand(&url, 0, 2));
        let variables = format!("{} {}", by_hand(&url, 1, 2), cluster.home("home", OWNER));
        assert_fails(&mut cluster.start("train", OWNER, 1, &variables), &["sealed"]);
    });
}

/// As under torchft, where each host runs a torchrun of its own, and one group spans them all.
#[test]
#[ignore = "needs root"]
fn a_group_that_spans_several_launches_of_one_host_is_sealed() {
    on_a_cluster(|cluster| {
        let (_server, url) = open_store(cluster);
        let mut ranks = [0, 1].map(|host| {
            let own_disk = cluster.folder(&format!("tmp-{host}"), OWNER, 0o700);
            let launch = "RANK=0 WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 ALLHANDS_INTERFACE=eth0";
            let variables = format!("{} {launch} TMPDIR={own_disk}", by_hand(&url, host, 2));
            cluster.start("torch", OWNER, host, &variables)
        });
        cluster.stop_programs();
        ranks.iter_mut().for_each(assert_succeeds);
    });
}
