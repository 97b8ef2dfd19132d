//! `allhands bench links`.

use crate::harness::{Output, Scratch, expect, start};
use crate::support::network::{Block, Network, address, run};
use std::thread;

#[test]
fn the_ranks_of_one_host_test_every_pair() {
    let mut command = Scratch::new().allhands("bench links -n 3 --time 30ms --json");
    let output = command.current_dir("/").env_remove("TMPDIR").output().unwrap();
    let survey: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
    let links = survey["links"].as_array().unwrap();
    assert_eq!(
        Vec::from_iter(links.iter().map(|link| link["ranks"].to_string())),
        ["[0,1]", "[0,2]", "[1,2]"]
    );
    assert!(links.iter().all(|link| link["latency_us"].as_f64() > Some(0.0)
        && link["bytes_per_second"][1].as_f64() > Some(0.0)));
    expect(1, &mut Scratch::new().allhands("bench links -n 1")).assert_says("two ranks or more");
}

/// What rank 0 concludes on 8 hosts with jumbo frames and links of 50 Mbit/s, after some `damage`.
fn findings(damage: impl FnOnce(&Network)) -> Vec<String> {
    let (network, scratch) = (Network::new(8), Scratch::new());
    network.on_router(|| {
        for port in (0..8).map(|host| format!("dev port{host}")) {
            run(&format!("ip link set {port} mtu 9000"), "");
            run(&format!("tc qdisc add {port} root handle 1: htb default 1 r2q 100"), "");
            for (class, rate) in [(1, 50), (2, 5)] {
                run(&format!("tc class add {port} parent 1: classid 1:{class} htb rate {rate}mbit quantum 9100"), "");
            }
        }
    });
    damage(&network);
    let on_host = |host: usize| {
        network.enter(host);
        run("ip link set dev eth0 mtu 9000 gso_max_segs 1", "");
        let mut command = scratch.allhands("bench links");
        command.env("ALLHANDS_RANK", host.to_string()).env("ALLHANDS_SIZE", "8");
        start(command.env("ALLHANDS_STORE", "store").env("ALLHANDS_INTERFACE", "eth0"))
    };
    let ranks = Vec::from_iter(
        (0..8).map(|host| thread::scope(|scope| scope.spawn(|| on_host(host)).join().unwrap())),
    );
    let outputs =
        Vec::from_iter((0..).zip(ranks).map(|(rank, it)| it.expect(if rank == 0 { 3 } else { 0 })));
    let Output { stdout, .. } = &outputs[0];
    println!("{stdout}");
    let name = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let findings = stdout.lines().filter(|line| line.starts_with("The "));
    findings
        .map(|line| line.replace(&format!(" ({name})"), "").split(':').next().unwrap().into())
        .collect()
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn a_link_at_a_tenth_of_the_rate_and_a_dead_one_are_named() {
    let findings = findings(|network| {
        let filter = format!(
            "tc filter add dev port5 parent 1: protocol ip u32 match ip src {} flowid 1:2",
            address(2)
        );
        network.on_router(|| run(&filter, ""));
        network.block(Block::Drop, &[3], &[4]);
    });
    assert_eq!(
        findings,
        [
            "The link between rank 2 and rank 5 is slow",
            "The link between rank 3 and rank 4 is dead"
        ]
    );
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn a_port_that_drops_jumbo_frames_is_named() {
    let rules = "table ip jumbo { chain forward { type filter hook forward priority 0; oifname port6 meta length > 1500 drop; }; }";
    let findings = findings(|network| drop(network.on_router(|| run("nft -f -", rules))));
    assert_eq!(findings, ["The port of rank 6 drops large packets"]);
}
