//! One connection is reset, while its ends live and can reach each other.

use super::{LONG, Scene, across, exchange, freeze, kill};
use crate::harness::Member;
use crate::support::{
    eventually,
    network::{Block, Connection, Network},
};
use allhands::ErrorKind;
use std::{thread, time::Duration};

/// The connections between two hosts that carry bytes while their ranks are between calls.
fn heartbeat_links(network: &Network, near: usize, far: usize) -> Vec<Connection> {
    // The last call's bytes may still be on their way.
    thread::sleep(Duration::from_millis(200));
    let (before, mut links) = (network.connections(near, far), Vec::new());
    eventually("a heartbeat", || {
        thread::sleep(Duration::from_secs(1));
        links = network.connections(near, far);
        links.retain(|link| !before.contains(link));
        !links.is_empty()
    });
    links
}

fn assert_next_verdict(group: &mut Member, scene: &Scene, kind: ErrorKind, culprits: &[usize]) {
    let error = scene.next_failure(group);
    assert_eq!((error.kind(), error.culprits()), (kind, culprits), "{error}");
}

fn a_data_link_is_reset_and_all_go_on(group: &mut Member, scene: &Scene) {
    exchange(group, LONG).unwrap();
    scene.change(|network| {
        let busiest = network.connections(1, 2).into_iter().max_by_key(|link| link.bytes);
        assert!(network.abort(busiest.unwrap()));
    });
    assert_next_verdict(group, scene, ErrorKind::Stalled, &[1, 2]);
    scene.assert_only_these_go_on(group, &[0, 1, 2, 3]);
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn a_reset_of_a_data_link_names_its_ends_and_costs_no_rank() {
    across(&[0, 1, 2, 3]).run(a_data_link_is_reset_and_all_go_on);
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn nobody_notices_when_a_heartbeat_link_is_aborted() {
    across(&[0, 1, 2, 3]).run(|group, scene| {
        scene.change(|network| assert!(network.abort(heartbeat_links(network, 1, 2)[0])));
        scene.assert_undisturbed(group, 1.5);
        // Now all of them, including the one that was made again, and from the other end.
        scene.change(|network| {
            let links = heartbeat_links(network, 2, 1);
            assert!(links.into_iter().filter(|&link| network.abort(link)).count() > 0);
        });
        scene.assert_undisturbed(group, 1.5);
    });
}

/// Resets the heartbeat links between ranks 1 and 2, which cannot connect again for most of the
/// liveness timeout. Once all has healed, and any verdict is overdue, `later` runs.
fn after_a_reset_during_an_outage(outage: Block, later: fn(&mut Member, &Scene)) {
    across(&[0, 1, 2, 3]).liveness(4).run(|group, scene| {
        let span = scene.liveness * 3 / 4;
        scene.change(|network| {
            let links = heartbeat_links(network, 1, 2);
            network.lasting(span).block(outage, &[1], &[2]);
            links.into_iter().for_each(|link| drop(network.reset(link)));
        });
        thread::sleep(span);
        scene.assert_undisturbed(group, 0.5);
        later(group, scene);
    });
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn after_a_reset_with_syns_lost_another_reset_leaves_one_group() {
    after_a_reset_during_an_outage(Block::DropSyns, a_data_link_is_reset_and_all_go_on);
}

fn a_kill_costs_only_its_victim(group: &mut Member, scene: &Scene) {
    scene.suffer(3, kill);
    assert_next_verdict(group, scene, ErrorKind::Exited, &[3]);
    scene.assert_only_these_go_on(group, &[0, 1, 2]);
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn after_a_reset_with_syns_lost_a_kill_costs_only_its_victim() {
    after_a_reset_during_an_outage(Block::DropSyns, a_kill_costs_only_its_victim);
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn after_a_reset_with_redials_refused_a_kill_costs_only_its_victim() {
    after_a_reset_during_an_outage(Block::Refuse, a_kill_costs_only_its_victim);
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn after_a_reset_with_syns_lost_a_freeze_is_noticed() {
    after_a_reset_during_an_outage(Block::DropSyns, |group, scene| {
        scene.suffer(2, freeze);
        assert_next_verdict(group, scene, ErrorKind::Frozen, &[2]);
        scene.assert_only_these_go_on(group, &[0, 1, 3]);
    });
}

/// Ranks 0 and 1 wait for rank 2, which first does `harm` to the connection between them.
fn while_rank_1_checks_in(harm: fn(&Network, Connection)) {
    across(&[0, 1, 2]).liveness(10).run_unformed(|scene| {
        if scene.me() == 2 {
            // The handshake alone has fewer bytes.
            let checked_in =
                || scene.network.connections(1, 0).into_iter().find(|it| it.bytes > 200);
            eventually("rank 1 to check in", || checked_in().is_some());
            thread::sleep(Duration::from_millis(300));
            harm(&scene.network, checked_in().unwrap());
        }
        assert_eq!(scene.members(scene.connect(scene.builder())), [0, 1, 2]);
    });
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn a_rank_whose_check_in_is_reset_checks_in_again() {
    while_rank_1_checks_in(|network, connection| assert!(network.abort(connection)));
}

#[test]
#[ignore = "needs network namespaces: run .ci/test-namespaces"]
fn a_rank_whose_roster_is_lost_to_a_reset_fetches_it_again() {
    while_rank_1_checks_in(|network, connection| {
        network.lasting(Duration::from_millis(1500)).block(Block::Drop, &[0], &[1]);
        assert!(network.abort(connection));
    });
}
