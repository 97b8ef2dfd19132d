//! Forming, joining and asking for status, through each kind of store and launcher.

use crate::{
    cluster::{
        Cluster, OWNER, STRANGER, assert_fails, assert_succeeds, by_hand, mode, on_a_cluster,
    },
    programs::{DATA, TRAFFIC},
    support::{eventually, network},
};
use allhands::{rendezvous::Server, testing::Process};
use std::{fs, path::Path};

fn slurm(rank: usize) -> String {
    let first = network::address(0);
    format!(
        "SLURM_PROCID={rank} SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 \
         SLURM_STEP_NODELIST={first},other SLURM_JOB_ID=41 SLURM_STEP_ID=0"
    )
}

fn kubeflow(rank: usize) -> String {
    format!("RANK={rank} WORLD_SIZE=2 MASTER_ADDR={} MASTER_PORT=23456", network::address(0))
}

/// A store that serves anyone, as Horovod's and Paddle's do.
pub fn open_store(cluster: &Cluster) -> (Server, String) {
    let start = || Server::start((network::ROUTER, 0).into(), None).unwrap();
    let server = cluster.network.on_router(start);
    let url = server.url();
    (server, url)
}

/// Starts rank 0 on host 0, lets a stranger try for rank 1, and then starts the real rank 1 on host 1.
/// The job must work, and no data may show on the network.
fn keeps_out_and_encrypts(cluster: &mut Cluster, variables: impl Fn(usize) -> String, home: &str) {
    let capture = cluster.capture();
    let mut first = cluster.start("train", OWNER, 0, &format!("{} {home}", variables(0)));
    let strangers_home = cluster.home("strangers-home", STRANGER);
    for host in [0, 1] {
        let variables = format!("{} {strangers_home}", variables(1));
        assert_fails(&mut cluster.start("train", STRANGER, host, &variables), &["ALLHANDS_SECRET"]);
    }
    assert_succeeds(&mut cluster.start("train", OWNER, 1, &format!("{} {home}", variables(1))));
    assert_succeeds(&mut first);
    assert!(!capture.holds(DATA, TRAFFIC));
}

fn await_record(store: &str) -> std::path::PathBuf {
    let record = Path::new(store).join("default.group");
    eventually("rank 0's record", || record.exists());
    record
}

#[test]
#[ignore = "needs root"]
fn slurm_and_kubeflow_need_only_a_shared_home() {
    on_a_cluster(|cluster| {
        let home = cluster.home("home", OWNER);
        keeps_out_and_encrypts(cluster, slurm, &home);
        keeps_out_and_encrypts(cluster, kubeflow, &home);
        assert_eq!(mode(cluster.path("home/.allhands-key")), 0o600);
    });
}

#[test]
#[ignore = "needs root"]
fn a_store_that_serves_anyone_needs_only_a_shared_home() {
    on_a_cluster(|cluster| {
        let (_server, url) = open_store(cluster);
        let home = cluster.home("home", OWNER);
        keeps_out_and_encrypts(cluster, |rank| by_hand(&url, rank, 2), &home);
    });
}

#[test]
#[ignore = "needs root"]
fn a_shared_folder_needs_no_home_and_is_closed_to_others_whatever_its_mode() {
    on_a_cluster(|cluster| {
        for folder_mode in [None, Some(0o755), Some(0o777), Some(0o1777)] {
            let name = format!("store-{:o}", folder_mode.unwrap_or(0));
            let store = match folder_mode {
                Some(folder_mode) => cluster.folder(&name, OWNER, folder_mode),
                None => cluster.path(&name),
            };
            let capture = cluster.capture();
            let mut first = cluster.start("train", OWNER, 0, &by_hand(&store, 0, 2));
            assert_eq!(mode(await_record(&store)), 0o600);
            assert_eq!(mode(&store), folder_mode.unwrap_or(0o700) & 0o777);
            let mut stranger = cluster.start("train", STRANGER, 1, &by_hand(&store, 1, 2));
            assert_fails(&mut stranger, &["another user", "ALLHANDS_SECRET"]);
            assert_succeeds(&mut cluster.start("train", OWNER, 1, &by_hand(&store, 1, 2)));
            assert_succeeds(&mut first);
            assert!(!capture.holds(DATA, TRAFFIC));
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_does_not_follow_a_record_that_a_stranger_has_planted() {
    on_a_cluster(|cluster| {
        let store = cluster.folder("store", OWNER, 0o777);
        let _impostor = cluster.start("train", STRANGER, 0, &by_hand(&store, 0, 2));
        let readable = std::os::unix::fs::PermissionsExt::from_mode(0o644);
        fs::set_permissions(await_record(&store), readable).unwrap();
        let mut victim = cluster.start("train", OWNER, 1, &by_hand(&store, 1, 2));
        assert_fails(&mut victim, &[&format!("another user (uid {STRANGER})")]);
    });
}

#[test]
#[ignore = "needs root"]
fn two_users_share_a_job_through_a_secret_and_a_folder_that_was_made_first() {
    on_a_cluster(|cluster| {
        let store = cluster.folder("store", OWNER, 0o1777);
        let variables = |rank| by_hand(&store, rank, 2) + " ALLHANDS_SECRET=hunter2";
        let capture = cluster.capture();
        let mut first = cluster.start("train", OWNER, 0, &variables(0));
        assert_succeeds(&mut cluster.start("train", STRANGER, 1, &variables(1)));
        assert_succeeds(&mut first);
        assert!(!capture.holds(DATA, TRAFFIC));
    });
}

#[test]
#[ignore = "needs root"]
fn only_turning_encryption_off_shows_the_data() {
    on_a_cluster(|cluster| {
        let variables = |rank| by_hand(&cluster.path("plain"), rank, 2) + " ALLHANDS_ENCRYPT=0";
        let variables = [variables(0), variables(1)];
        let capture = cluster.capture();
        let mut ranks = [0, 1].map(|rank| cluster.start("train", OWNER, rank, &variables[rank]));
        ranks.iter_mut().for_each(assert_succeeds);
        assert!(capture.holds(DATA, TRAFFIC));
    });
}

#[test]
#[ignore = "needs root"]
fn hosts_with_no_home_and_no_store_in_common_are_told_to_set_a_secret() {
    on_a_cluster(|cluster| {
        for rank in [0, 1] {
            let mut homeless = cluster.start("train", OWNER, rank, &kubeflow(rank));
            assert_fails(&mut homeless, &["/nonexistent", "ALLHANDS_SECRET"]);
        }
        let (_server, url) = open_store(cluster);
        let homes = [cluster.home("home-0", OWNER), cluster.home("home-1", OWNER)];
        let launches: [&dyn Fn(usize) -> String; 2] = [&kubeflow, &|rank| by_hand(&url, rank, 2)];
        for launch in launches {
            let variables = |rank: usize| format!("{} {}", launch(rank), homes[rank]);
            let _first = cluster.start("train", OWNER, 0, &variables(0));
            assert_fails(
                &mut cluster.start("train", OWNER, 1, &variables(1)),
                &["ALLHANDS_SECRET"],
            );
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_job_on_one_host_needs_no_home_and_keeps_the_hosts_other_users_out() {
    on_a_cluster(|cluster| {
        let torchrun = |rank| kubeflow(rank) + " LOCAL_WORLD_SIZE=2";
        let mut first = cluster.start("train", OWNER, 0, &torchrun(0));
        assert_fails(&mut cluster.start("train", STRANGER, 0, &torchrun(1)), &["ALLHANDS_SECRET"]);
        assert_succeeds(&mut cluster.start("train", OWNER, 0, &torchrun(1)));
        assert_succeeds(&mut first);
    });
}

#[test]
#[ignore = "needs root"]
fn only_the_owner_can_join_a_running_job_or_ask_for_its_status() {
    on_a_cluster(|cluster| {
        let (_server, url) = open_store(cluster);
        let stores = [url, cluster.folder("store", OWNER, 0o777)];
        let owners_home = cluster.home("home", OWNER);
        let strangers_home = cluster.home("strangers-home", STRANGER);
        let capture = cluster.capture();
        let mut members: Vec<Process> = Vec::new();
        for store in stores {
            let founding = format!("{} {owners_home}", by_hand(&store, 0, 1));
            let mut founder = cluster.start("elastic", OWNER, 0, &founding);
            founder.wait_for("size 1");
            let joining = |home| format!("ALLHANDS_STORE={store} ALLHANDS_JOIN=1 {home}");
            for program in ["elastic", "status"] {
                let mut stranger = cluster.start(program, STRANGER, 1, &joining(&strangers_home));
                assert_fails(&mut stranger, &["ALLHANDS_SECRET"]);
            }
            assert!(!founder.output().contains("admitted"));
            let mut newcomer = cluster.start("elastic", OWNER, 1, &joining(&owners_home));
            newcomer.wait_for("size 2");
            assert_succeeds(&mut cluster.start("status", OWNER, 1, &joining(&owners_home)));
            members.extend([founder, newcomer]);
        }
        cluster.stop_programs();
        members.iter_mut().for_each(assert_succeeds);
        assert!(!capture.holds(DATA, TRAFFIC));
    });
}
