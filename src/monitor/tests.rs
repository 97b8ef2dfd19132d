use super::{
    Evidence, Mode,
    simulation::{LIVENESS, TIMEOUT, World},
};
use crate::{
    ErrorKind::{self, *},
    types::signature::{Operation, Signature},
};
use std::{collections::BTreeSet, time::Duration};

const SECOND: Duration = Duration::from_secs(1);

/// Seeded worlds of at least `least` ranks, each with a rank picked at random.
fn worlds(least: usize) -> impl Iterator<Item = (World, usize)> {
    (0..48).map(move |seed| {
        let size = least + seed as usize % 12 + if seed == 47 { 30 } else { 0 };
        let mut world = World::new(size, seed);
        let rank = world.random.usize(..size);
        (world, rank)
    })
}

fn call(length: usize) -> Signature {
    Signature::new(Operation::Allreduce).of(crate::reduce::Scalar::F32).length(length)
}

fn enter_all_but(world: &mut World, absent: Option<usize>) {
    world
        .running()
        .into_iter()
        .filter(|&rank| Some(rank) != absent)
        .for_each(|rank| _ = world.enter(rank, call(10)));
}

#[track_caller]
fn assert_verdict(world: &World, ranks: &[usize], kind: ErrorKind, culprits: &[usize]) {
    for &rank in ranks {
        let verdict =
            world.machines[rank].verdict().map(|verdict| (verdict.kind, &verdict.culprits[..]));
        assert_eq!(verdict, Some((kind, culprits)), "rank {rank} of {}", world.machines.len());
    }
}

fn assert_calm(world: &World) {
    assert!(world.running().iter().all(|&rank| world.machines[rank].verdict().is_none()));
}

#[test]
fn an_exit_is_no_failure_until_the_rank_is_needed() {
    for (mut world, victim) in worlds(2) {
        enter_all_but(&mut world, None);
        world.kill(victim);
        world.run(3 * LIVENESS);
        assert_calm(&world);
        let finder = world.random.choice(world.running()).unwrap();
        world.report(finder, Evidence::Lost(victim));
        world.run(SECOND);
        assert_verdict(&world, &world.running(), Exited, &[victim]);
    }
}

#[test]
fn a_link_that_is_reset_is_no_exit() {
    for (mut world, rank) in worlds(2) {
        world.reset(rank, (rank + 1) % world.machines.len());
        world.run(3 * LIVENESS);
        assert_calm(&world);
        assert!(world.machines.iter().all(|machine| machine.gossip.departures().next().is_none()));
    }
}

#[test]
fn a_survivor_that_gives_up_first_is_not_blamed() {
    for (mut world, victim) in worlds(3) {
        enter_all_but(&mut world, None);
        world.kill(victim);
        let hasty = world.random.choice(world.running()).unwrap();
        world.report(hasty, Evidence::Lost(victim));
        while world.machines[hasty].verdict().is_none() {
            world.run(Duration::from_millis(1));
        }
        world.kill(hasty);
        world.running().into_iter().for_each(|rank| world.report(rank, Evidence::Lost(hasty)));
        world.run(SECOND);
        assert_verdict(&world, &world.running(), Exited, &[victim]);
    }
}

#[test]
fn a_rank_that_left_before_the_call_is_named() {
    for (mut world, leaver) in worlds(2) {
        world.leave(leaver);
        enter_all_but(&mut world, None);
        world.run(SECOND);
        assert_verdict(&world, &world.running(), Left, &[leaver]);
    }
}

#[test]
fn stopped_ranks_are_named_within_the_liveness_timeout_and_a_second() {
    for (mut world, first) in worlds(6) {
        world.stopped = BTreeSet::from([first, world.random.usize(..6)]);
        let stopped = Vec::from_iter(world.stopped.clone());
        world.run(LIVENESS + SECOND);
        assert_verdict(&world, &world.running(), Frozen, &stopped);
        world.mend();
        world.run(SECOND);
        assert_verdict(&world, &stopped, Frozen, &stopped);
    }
}

#[test]
fn a_short_stop_or_a_stop_of_the_whole_job_is_no_failure() {
    for (mut world, rank) in worlds(2) {
        for (stopped, span) in [(vec![rank], LIVENESS * 3 / 4), (world.running(), LIVENESS * 10)] {
            world.stopped = stopped.into_iter().collect();
            world.run(span);
            world.mend();
            world.run(2 * LIVENESS);
            assert_calm(&world);
        }
    }
}

#[test]
fn each_side_of_a_partition_names_only_the_other() {
    for (mut world, rank) in worlds(2) {
        world.cut = (0..world.machines.len())
            .filter(|&other| other != rank && (other == (rank + 1) % 2 || world.random.bool()))
            .collect();
        world.run(LIVENESS + SECOND);
        for rank in world.running() {
            let verdict = world.machines[rank].verdict().unwrap();
            assert!(
                verdict
                    .culprits
                    .iter()
                    .all(|culprit| world.cut.contains(culprit) != world.cut.contains(&rank))
            );
        }
    }
}

#[test]
fn a_rank_that_never_enters_is_warned_about_once_and_named_at_the_timeout() {
    for (mut world, absent) in worlds(2).step_by(4) {
        enter_all_but(&mut world, Some(absent));
        world.run(TIMEOUT - SECOND);
        assert_calm(&world);
        assert_eq!(world.warnings.len(), world.machines.len() - 1);
        assert!(
            world.warnings.iter().all(|(_, text)| text.starts_with(&format!("rank {absent} ")))
        );
        world.run(2 * SECOND);
        assert_verdict(&world, &world.running(), Absent, &[absent]);
    }
}

#[test]
fn a_mismatch_blames_the_minority_even_if_no_data_shows_it() {
    for (mut world, odd) in worlds(2) {
        enter_all_but(&mut world, Some(odd));
        let theirs = world.enter(odd, call(9));
        if world.random.bool() {
            world.report((odd + 1) % world.machines.len(), Evidence::Disagrees(odd, theirs));
        }
        world.run(SECOND);
        let culprits = if world.machines.len() == 2 { vec![0, 1] } else { vec![odd] };
        assert_verdict(&world, &world.running(), Mismatch, &culprits);
        let deed = &world.machines[0].verdict().unwrap().deed;
        assert!(deed.contains("9 of f32") && deed.contains("10 of f32"), "{deed}");
    }
}

#[test]
fn a_link_that_does_not_deliver_is_named_by_both_its_ends() {
    for (mut world, waiter) in worlds(3).step_by(4) {
        enter_all_but(&mut world, None);
        let sender = (waiter + 1) % world.machines.len();
        world.applications.iter_mut().for_each(|it| it.0.awaited = vec![waiter]);
        world.applications[waiter].0.awaited = vec![sender];
        world.applications[sender].0.backlog = vec![waiter];
        world.run(TIMEOUT + SECOND);
        assert_verdict(
            &world,
            &world.running(),
            Stalled,
            &[waiter.min(sender), waiter.max(sender)],
        );
    }
}

#[test]
fn a_rank_that_sleeps_in_a_call_which_the_others_finished_is_named_alone() {
    for (mut world, sleeper) in worlds(2).step_by(4) {
        enter_all_but(&mut world, None);
        for application in &mut world.applications {
            (application.0.mode, application.0.awaited) = (Mode::Message, vec![sleeper]);
        }
        let peer = (sleeper + 1) % world.machines.len();
        let status = &mut world.applications[sleeper].0;
        (status.mode, status.awaited) = (Mode::Call, vec![peer]);
        world.run(TIMEOUT + SECOND);
        assert_verdict(&world, &world.running(), Absent, &[sleeper]);
    }
}

#[test]
fn a_rank_that_parks_only_after_its_timeout_still_names_whom_it_waits_for() {
    for (mut world, waiter) in worlds(2).step_by(4) {
        let source = (waiter + 1) % world.machines.len();
        world.applications[waiter].0.mode = Mode::Message;
        world.run(TIMEOUT + Duration::from_millis(450));
        assert_calm(&world);
        world.applications[waiter].0.awaited = vec![source];
        world.run(SECOND);
        assert_verdict(&world, &world.running(), Absent, &[source]);
    }
}

/// The different plans that ranks have decided on, whether or not they lived on.
fn decisions(world: &World) -> BTreeSet<Vec<usize>> {
    world.machines.iter().filter_map(|machine| Some(machine.decision()?.kept.clone())).collect()
}

fn shrink_all(world: &mut World) {
    for rank in world.running() {
        world.shrink(rank);
        let pause = world.random.u64(..10);
        world.run(Duration::from_millis(pause));
    }
}

#[test]
fn survivors_agree_on_one_list_although_more_die_meanwhile() {
    for (mut world, victim) in
        (0..4).flat_map(|_| worlds(2)).enumerate().map(|(seed, (mut world, rank))| {
            world.random.seed(seed as u64);
            (world, rank)
        })
    {
        world.kill(victim);
        shrink_all(&mut world);
        // The lowest rank is the proposer, and so the most harmful to lose.
        while world.running().len() > 1 && world.random.bool() {
            let pause = world.random.u64(..80);
            world.run(Duration::from_millis(pause));
            let next = if world.random.bool() {
                world.running()[0]
            } else {
                world.random.choice(world.running()).unwrap()
            };
            world.kill(next);
        }
        world.run(3 * SECOND);
        let lists: BTreeSet<_> = world
            .running()
            .iter()
            .map(|&rank| world.machines[rank].outcome().unwrap().unwrap().kept)
            .collect();
        let list = lists.first().unwrap();
        assert!(
            lists.len() == 1
                && !list.contains(&victim)
                && world.running().iter().all(|rank| list.contains(rank))
        );
    }
}

#[test]
fn only_a_majority_goes_on_after_a_partition_even_once_it_heals() {
    for (mut world, _) in worlds(2) {
        let size = world.machines.len();
        let mut ranks: Vec<usize> = (0..size).collect();
        world.random.shuffle(&mut ranks);
        let (fewer, more) = ranks.split_at(world.random.usize(1..=size / 2));
        world.cut = fewer.iter().copied().collect();
        world.run(LIVENESS + SECOND);
        shrink_all(&mut world);
        world.run(8 * LIVENESS);
        let expected = (more.len() > fewer.len())
            .then(|| Vec::from_iter(BTreeSet::from_iter(more.iter().copied())));
        assert_eq!(
            decisions(&world),
            expected.clone().into_iter().collect(),
            "{fewer:?} of {size}"
        );
        // The new group closes its old links, which must not look like exits to the others.
        expected.iter().flatten().for_each(|&rank| world.kill(rank));
        world.mend();
        world.run(SECOND);
        shrink_all(&mut world);
        world.run(2 * LIVENESS);
        assert!(fewer.iter().all(|&rank| world.machines[rank].outcome().unwrap().is_err()));
    }
}

#[test]
fn one_of_two_goes_on_once_the_silent_one_is_known_to_have_exited() {
    let mut world = World::new(2, 0);
    world.stopped.insert(1);
    world.run(LIVENESS + SECOND);
    world.shrink(0);
    assert_eq!(world.machines[0].outcome().unwrap().unwrap_err().kind(), NoQuorum);
    world.kill(1);
    world.run(SECOND);
    world.shrink(0);
    assert_eq!(world.machines[0].outcome().unwrap().unwrap().kept, [0]);
}

#[test]
fn a_rank_that_was_given_up_is_told_so_when_it_wakes() {
    for (mut world, sleeper) in worlds(3) {
        world.applications[sleeper].0.mode = Mode::Idle;
        world.stopped.insert(sleeper);
        world.run(LIVENESS + SECOND);
        shrink_all(&mut world);
        world.run(2 * SECOND);
        world.running().into_iter().for_each(|rank| world.kill(rank));
        world.mend();
        world.run(SECOND);
        world.shrink(sleeper);
        assert_eq!(world.machines[sleeper].outcome().unwrap().unwrap_err().kind(), Evicted);
    }
}

#[test]
fn a_rank_that_wakes_to_find_all_gone_goes_on_only_if_it_was_heard_since() {
    for ((mut world, sleeper), heard) in worlds(3).zip([false, true].into_iter().cycle()) {
        world.stopped.insert(sleeper);
        world.run(LIVENESS * 2 / 3);
        let others = world.running();
        world.mend();
        if heard {
            world.run(2 * LIVENESS);
        }
        others.into_iter().for_each(|rank| world.kill(rank));
        world.shrink(sleeper);
        world.run(3 * LIVENESS);
        let outcome = world.machines[sleeper].outcome().unwrap();
        let expected = if heard { Ok(vec![sleeper]) } else { Err(NoQuorum) };
        assert_eq!(outcome.map(|plan| plan.kept).map_err(|error| error.kind()), expected);
    }
}

#[test]
fn ranks_that_stood_still_together_do_not_vouch_for_each_other() {
    for (mut world, _) in worlds(5) {
        world.stopped = BTreeSet::from([0, 1]);
        world.run(LIVENESS * 2 / 3);
        world.running().into_iter().for_each(|rank| world.kill(rank));
        world.mend();
        world.run(2 * LIVENESS);
        shrink_all(&mut world);
        world.run(2 * LIVENESS);
        assert!(decisions(&world).is_empty());
    }
}
