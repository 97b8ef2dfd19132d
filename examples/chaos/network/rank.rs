//! A process of a network trial: it works, and shrinks after each failure, until it is ended.
#![allow(unsafe_code)]

use super::{
    log::{Event, note},
    plan::{Phase, Plan},
};
use crate::{
    member::{ID, Id, Member},
    support::{self, await_cue, network::Network},
    work::{Failure, Work},
};
use allhands::{Error, ErrorKind, blocking::Group, testing::Rank};
use fastrand::Rng;
use std::{env, thread, time::Duration};

/// Between steps, so that many trials can share a core.
const PAUSE: Duration = Duration::from_millis(150);
const LONGEST: usize = 10_000;

pub fn live(plan: &Plan, rank: &Rank) {
    support::die_with_supervisor();
    let id: Id = env::var(ID).map_or(rank.rank(), |id| id.parse().unwrap());
    Network::inherited().enter(plan.hosts[id]);
    // SAFETY: the process's other threads are blocked, and read no variables.
    unsafe { env::remove_var("ALLHANDS_INTERFACE") };
    let await_fault = || {
        note(&Event::Ready);
        await_cue(rank, "go");
    };

    let builder = Group::builder(rank.rank(), rank.size()).liveness_timeout(plan.liveness);
    let (phase, formed) = if id >= plan.founders {
        note(&Event::Ready);
        (Phase::Grow, builder.join(rank.store()))
    } else if plan.phase == Phase::Forming {
        await_fault();
        (Phase::Forming, builder.connect_timeout(plan.liveness * 4).connect(rank.store()))
    } else {
        (Phase::Forming, builder.connect(rank.store()))
    };
    let mut member = match formed {
        Ok(group) => Member::new(group, Work::new(LONGEST), id, plan.seed),
        Err(error) => {
            failed(phase, &error, if id < plan.founders { error.culprits() } else { &[] });
            return note(&Event::GaveUp);
        }
    };

    let grows = plan.hosts.len() > plan.founders;
    let mut outcome = Ok(());
    if id < plan.founders {
        member.ids = (0..plan.founders).map(Some).collect();
        if plan.phase != Phase::Forming {
            step(&mut member, grows).expect("a failure before any fault");
            await_fault();
            outcome = begin(&mut member, plan);
        }
    }
    loop {
        match outcome {
            Ok(()) => outcome = step(&mut member, grows).map(|()| thread::sleep(PAUSE)),
            Err(ErrorKind::Evicted) => support::stay(),
            Err(_) => outcome = shrink(&mut member),
        }
    }
}

/// The kind of an error that has been noted.
type Outcome = Result<(), ErrorKind>;

/// Makes the call that the first fault is aimed at.
fn begin(member: &mut Member, plan: &Plan) -> Outcome {
    match plan.phase {
        Phase::Forming | Phase::Calls => Ok(()),
        Phase::Split => {
            let split = member.work.split(&mut member.group, &mut Rng::with_seed(plan.seed));
            split.map_err(|failure| blame(member, Phase::Split, &failure))
        }
        Phase::Shrink => shrink(member),
        Phase::Grow => grow(member),
    }
}

fn step(member: &mut Member, grows: bool) -> Outcome {
    let called = member.roll_call().map_err(|error| Failure::of(&member.group, error));
    let worked = called.and_then(|mut rng| {
        note(&Event::Members(member.members()));
        (0..2).try_for_each(|_| member.work.any(&mut member.group, &mut rng))
    });
    worked.map_err(|failure| blame(member, Phase::Calls, &failure))?;
    if grows {
        grow(member)?;
    }
    note(&Event::Worked);
    Ok(())
}

// A regrouping that fails may have renumbered the ranks, so its culprits cannot be told.
fn shrink(member: &mut Member) -> Outcome {
    let shrunk = member.shrink().map_err(|error| failed(Phase::Shrink, &error, &[]));
    shrunk.inspect_err(|_| thread::sleep(PAUSE))
}

fn grow(member: &mut Member) -> Outcome {
    member.grow().map(drop).map_err(|error| failed(Phase::Grow, &error, &[]))
}

fn blame(member: &Member, phase: Phase, failure: &Failure) -> ErrorKind {
    let known = |rank: usize| *member.ids.get(rank)?;
    let culprits: Vec<Id> = failure.culprits().into_iter().filter_map(known).collect();
    failed(phase, &failure.error, &culprits)
}

fn failed(phase: Phase, error: &Error, culprits: &[Id]) -> ErrorKind {
    let (kind, text) = (error.kind(), error.to_string());
    note(&Event::Failed { phase, kind, culprits: culprits.to_vec(), text });
    kind
}
