//! Jobs across hosts made of network namespaces. `.ci/test-namespaces` runs these.
#![allow(unsafe_code)]

use crate::harness::{MOMENT, Member, SHORT_LIVENESS, assert_pass, assert_verdict, failure};
use crate::support::{await_cue, cue, meet, shared_mappings};
use allhands::{
    ErrorKind, Op,
    testing::{Rank, Ranks},
};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use std::{
    env,
    fs::File,
    os::fd::AsFd,
    process::{self, Command},
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
    time::Duration,
};

/// Hosts on one bridge, at 10.77.0.x. Each also has an address that leads nowhere, listed first.
struct Network {
    name: String,
    hosts: usize,
}

fn ip(arguments: &str) {
    let output = Command::new("ip").args(arguments.split(' ')).output().expect("needs iproute2");
    assert!(output.status.success(), "ip {arguments}: {}", String::from_utf8_lossy(&output.stderr));
}

impl Network {
    fn new(hosts: usize) -> Self {
        static COUNT: AtomicUsize = AtomicUsize::new(0);
        let name = format!("allhands-{}-{}", process::id(), COUNT.fetch_add(1, SeqCst));
        let network = Self { name: name.clone(), hosts };
        ip(&format!("netns add {name}-hub"));
        ip(&format!("-n {name}-hub link add bridge0 up type bridge"));
        for host in 0..hosts {
            ip(&format!("netns add {name}-{host}"));
            let on_host = |command: &str| ip(&format!("-n {name}-{host} {command}"));
            on_host("link set lo up");
            on_host("link add docker0 up type veth peer name nowhere");
            on_host("link set nowhere up");
            // Hosts 0 and 1 have the same one, as under Docker, so dialling it reaches oneself.
            on_host(&format!("address add 172.17.0.{}/16 dev docker0", host.max(1)));
            on_host(&format!("link add eth0 up type veth peer name port{host} netns {name}-hub"));
            on_host(&format!("address add 10.77.0.{}/24 dev eth0", host + 1));
            ip(&format!("-n {name}-hub link set port{host} master bridge0 up"));
        }
        network
    }

    /// Silently drops all traffic between two sets of hosts.
    fn cut(&self, left: &[usize], right: &[usize]) {
        for (near, far) in [(left, right), (right, left)] {
            let far: Vec<String> = far.iter().map(|host| format!("10.77.0.{}", host + 1)).collect();
            let chain = "chain input { type filter hook input priority 0;";
            let rules =
                format!("table ip cut {{ {chain} ip saddr {{ {} }} drop; }}; }}", far.join(","));
            for host in near {
                ip(&format!("netns exec {}-{host} nft {rules}", self.name));
            }
        }
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for suffix in (0..self.hosts).map(|host| host.to_string()).chain(["hub".into()]) {
            let _ = Command::new("ip")
                .args(["netns", "del", &format!("{}-{suffix}", self.name)])
                .status();
        }
    }
}

/// Runs a rank on each of `hosts`, with no interface given. Once all have formed the group, the
/// network is cut between the two `sides`, and then `body` runs.
fn across(hosts: &[usize], sides: [&[usize]; 2], body: impl Fn(&mut Member, &Rank) + Sync) {
    across_with(SHORT_LIVENESS, hosts, sides, body);
}

fn across_with(
    liveness: Duration,
    hosts: &[usize],
    sides: [&[usize]; 2],
    body: impl Fn(&mut Member, &Rank) + Sync,
) {
    let body = |rank: Rank| {
        let path = format!("/run/netns/{}-{}", env::var("NETWORK").unwrap(), hosts[rank.rank()]);
        let namespace = File::open(path).unwrap();
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
        // SAFETY: the process's other threads are blocked, and read no variables.
        unsafe { env::remove_var("ALLHANDS_INTERFACE") };
        let builder = allhands::Group::builder(rank.rank(), rank.size());
        let mut group = Member::built(builder.liveness_timeout(liveness), &rank);
        group.assert_works();
        println!("ready");
        await_cue(&rank, "go");
        body(&mut group, &rank);
        meet(&rank, "done");
    };
    Ranks::new(hosts.len()).supervise(body, |launcher| {
        let network = Network::new(hosts.iter().max().unwrap() + 1);
        let mut ranks = crate::harness::start_ready(launcher.env("NETWORK", &network.name));
        network.cut(sides[0], sides[1]);
        cue(&launcher.rank(0), "go");
        assert_pass(&mut ranks, &[]);
    });
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn hosts_with_an_unreachable_second_address_find_each_other() {
    let hosts = [0, 1, 2, 0, 2, 0];
    across(&hosts, [&[], &[]], |group, rank| {
        let neighbours = hosts.iter().filter(|&&host| host == hosts[rank.rank()]).count();
        assert_eq!(ask!(group.local_size()), neighbours);
        assert!(neighbours == 1 || !shared_mappings().is_empty());
        let mut values = vec![rank.rank() as u32; 4 << 20];
        call!(group.allreduce(&mut values, Op::Sum)).unwrap();
        assert!(values.iter().all(|&sum| sum == 15));
        group.split(rank.rank() as u64 % 2, 0).assert_works();
    });
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn each_side_of_a_partition_names_only_the_other() {
    for hosts in [[0, 1, 2, 3], [0, 0, 3, 3]] {
        across(&hosts, [&[0, 1], &[2, 3]], |group, rank| {
            let error = failure(call!(group.barrier()));
            let far = |culprit: &usize| culprit / 2 != rank.rank() / 2;
            assert_eq!(error.kind(), ErrorKind::Frozen);
            assert!(!error.culprits().is_empty() && error.culprits().iter().all(far), "{error}");
        });
    }
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn one_broken_link_is_blamed_on_its_ends_alone() {
    across(&[0, 1, 2, 3], [&[1], &[2]], |group, _| {
        let (input, mut output) = (vec![0u8; 4 << 20], vec![0; 4 << 20]);
        let first = call!(group.within(Duration::from_secs(5)).alltoall(&input, &mut output));
        let error = failure(first.and_then(|()| call!(group.barrier())));
        assert!(matches!(error.culprits(), [1] | [2] | [1, 2]), "{error}");
    });
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn of_three_against_two_only_the_three_go_on() {
    across(&[0, 1, 2, 3, 4], [&[0, 3], &[1, 2, 4]], |group, rank| {
        failure(call!(group.barrier()));
        let shrunk = call!(group.shrink());
        if [0, 3].contains(&rank.rank()) {
            assert_eq!(failure(shrunk).kind(), ErrorKind::NoQuorum);
        } else {
            shrunk.unwrap();
            assert_eq!(call!(group.allgather_one(rank.rank())).unwrap(), [1, 2, 4]);
        }
    });
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn a_rank_that_never_noticed_a_partition_does_not_go_on_alone_once_it_heals() {
    across_with(Duration::from_secs(600), &[0, 1, 2], [&[0, 1], &[2]], |group, rank| {
        let heal = || {
            let status = Command::new("nft").args(["delete", "table", "ip", "cut"]).status();
            assert!(status.unwrap().success());
        };
        if rank.rank() < 2 {
            assert_verdict(call!(group.within(MOMENT).barrier()), ErrorKind::Frozen, &[2]);
            call!(group.shrink()).unwrap();
            heal();
            return meet(rank, "shrunk");
        }
        meet(rank, "shrunk");
        // This reaches the others' closed sockets, whose kernels then drop the unsent news.
        ask!(group.abort("to send something"));
        std::thread::sleep(MOMENT);
        heal();
        assert_eq!(failure(call!(group.shrink())).kind(), ErrorKind::Evicted);
    });
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn an_exit_is_known_although_the_second_address_never_refuses() {
    across_with(Duration::from_secs(600), &[1, 2], [&[], &[]], |group, rank| {
        if rank.rank() == 1 {
            cue(rank, "done-1");
            process::exit(0);
        }
        assert_verdict(call!(group.barrier()), ErrorKind::Exited, &[1]);
        call!(group.shrink()).unwrap();
        assert_eq!(group.place(), (0, 1));
    });
}
