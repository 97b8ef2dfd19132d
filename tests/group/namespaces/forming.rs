//! Which addresses are dialled, and what is said when none of them answers.

use super::{Scene, across};
use crate::harness::{assert_says, failure};
use crate::support::{
    network::{self, Block, address, outside_address},
    shared_mappings,
};
use allhands::{Builder, Error, ErrorKind, Op};
use rustix::thread::{UnshareFlags, unshare_unsafe};

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn hosts_with_an_unreachable_second_address_find_each_other() {
    let hosts = [0, 1, 2, 0, 2, 0];
    across(&hosts).run(|group, scene| {
        let neighbours = hosts.iter().filter(|&&host| host == hosts[scene.me()]).count();
        assert_eq!(ask!(group.local_size()), neighbours);
        assert!(neighbours == 1 || !shared_mappings().is_empty());
        let mut values = vec![scene.me() as u32; 4 << 20];
        call!(group.allreduce(&mut values, Op::Sum)).unwrap();
        assert!(values.iter().all(|&sum| sum == 15));
        group.split(scene.me() as u64 % 2, 0).assert_works();
    });
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn containers_behind_nat_with_no_hairpin_form_a_group() {
    let hosts = [0, 0, 1, 1];
    across(&hosts).run_unformed(|scene| {
        scene.change(|network| network.translate_addresses(2));
        let outside = outside_address(hosts[scene.me()]);
        let group = scene.connect(scene.builder().advertise(outside.to_string()));
        assert_eq!(ask!(group.local_size()), 2);
        assert_eq!(scene.members(group), [0, 1, 2, 3]);
    });
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn hosts_that_look_like_one_form_a_group() {
    across(&[0, 1, 2]).run_unformed(|scene| {
        // With no /proc, only their equal names are left to tell hosts apart, as for cloned machines.
        // SAFETY: the table of descriptors stays shared.
        unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
        network::run("mount --make-rprivate /", "");
        network::run("mount -t tmpfs tmpfs /proc", "");
        assert_eq!(scene.members(scene.connect(scene.builder())), [0, 1, 2]);
    });
}

/// The error of a group that cannot form. Each rank listens on port 7000 plus its number.
fn failure_to_form(scene: &Scene, builder: Builder) -> Error {
    let port = 7000 + scene.me() as u16;
    let builder = builder.ports(port..=port).connect_timeout(scene.liveness * 3).blocking();
    let error = failure(scene.bounded(5, || builder.connect(scene.rank.store())));
    assert!(matches!(error.kind(), ErrorKind::Connect | ErrorKind::Timeout), "{error:?}");
    error
}

/// It must say that `dialled` gave one of the `causes`, and which setting to look at.
fn assert_explains(error: &Error, dialled: &str, causes: &[&str]) {
    assert_says(error, &[dialled, "ALLHANDS_INTERFACE"]);
    assert!(causes.iter().any(|cause| error.to_string().contains(cause)), "no cause in: {error}");
}

/// Both ranks must explain it, since a user may read either's output.
fn assert_rank_1_is_unreachable(scene: &Scene, builder: Builder, dialled: &str, causes: &[&str]) {
    let error = failure_to_form(scene, builder);
    assert_explains(&error, &format!("{dialled}:7001"), causes);
    assert_says(&error, &["rank 1"]);
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn a_rank_that_listens_on_loopback_is_unreachable_and_has_not_exited() {
    across(&[0, 1]).run_unformed(|scene| {
        let builder = scene.builder().interface(["eth0", "lo"][scene.me()]);
        assert_rank_1_is_unreachable(scene, builder, "127.0.0.1", &["Connection refused"]);
    });
}

/// Rank 1 can dial out, as through most firewalls.
fn behind_a_firewall(how: Block, causes: &[&str]) {
    across(&[0, 1]).run_unformed(|scene| {
        scene.change(|network| drop(network.block_one_way(how, &[0], &[1])));
        assert_rank_1_is_unreachable(scene, scene.builder(), &address(1).to_string(), causes);
    });
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn a_rank_whose_firewall_drops_is_unreachable_and_has_not_exited() {
    behind_a_firewall(Block::DropSyns, &["timed out", "no answer"]);
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn a_connect_timeout_that_is_shorter_than_a_dial_still_gives_the_address() {
    for (hosts, seconds) in [(&[0, 1][..], 2), (&[0, 1, 2], 3), (&[0, 1, 2, 3], 2)] {
        across(hosts).liveness(30).run_unformed(|scene| {
            let others = Vec::from_iter(hosts.iter().copied().filter(|&host| host != 1));
            scene.change(|network| drop(network.block_one_way(Block::DropSyns, &others, &[1])));
            let builder = scene.builder().ports(7000..=7000);
            let builder = builder.connect_timeout(std::time::Duration::from_secs(seconds));
            let error = failure(builder.blocking().connect(scene.rank.store()));
            assert_explains(&error, &format!("{}:7000", address(1)), &["timed out"]);
            assert_eq!(error.culprits(), [1], "{error}");
        });
    }
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn a_rank_whose_firewall_rejects_is_unreachable_and_has_not_exited() {
    behind_a_firewall(Block::Refuse, &["Connection refused"]);
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn a_rank_that_cannot_reach_rank_0_says_what_it_dialled() {
    let dropped = (Block::Drop, &["timed out", "no answer"][..]);
    for (how, causes) in [dropped, (Block::Reset, &["Connection refused"])] {
        across(&[0, 1]).liveness(1).run_unformed(|scene| {
            scene.change(|network| drop(network.block(how, &[0], &[1])));
            // So rank 0 gives up first, and takes its record away.
            std::thread::sleep(scene.liveness * scene.me() as u32);
            let error = failure_to_form(scene, scene.builder());
            match scene.me() {
                0 => assert_eq!(error.culprits(), [1], "{error}"),
                _ => assert_explains(&error, &format!("{}:7000", address(0)), causes),
            }
        });
    }
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn a_long_transfer_is_spread_over_several_streams_and_every_card_that_is_listed() {
    across(&[0, 1]).run_unformed(|scene| {
        let cards = [address(scene.me()), network::outside_address(scene.me())];
        network::run(&format!("ip address add {} dev eth0", cards[1]), "");
        scene.change(|network| {
            let route =
                |host| format!("ip route add {} dev port{host}", network::outside_address(host));
            network.on_router(|| [0, 1].map(|host| network::run(&route(host), "")));
        });
        let group = scene.connect(scene.builder().interface(format!("{}, {}", cards[0], cards[1])));
        super::exchange(group, 8 << 20).unwrap();
        scene.meet();
        let sockets = network::run("ss --tcp --info --numeric --oneline --no-header", "");
        let sent = |line: &str| {
            line.split("bytes_acked:").nth(1)?.split(' ').next()?.parse::<usize>().ok()
        };
        let busy = Vec::from_iter(sockets.lines().filter(|line| sent(line) > Some(1 << 20)));
        assert_eq!(busy.len(), 4, "{sockets}");
        assert_eq!(busy.iter().filter(|line| line.contains("10.77.1.")).count(), 2, "{sockets}");
    });
}
