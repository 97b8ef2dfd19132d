//! The recipes of `docs/elastic.md`, as they are printed there.

use crate::harness::{assert_pass, assert_verdict, supervise};
use crate::support::{kill_self, meet};
use allhands::{
    Error,
    ErrorKind::{Exited, Frozen, Left, Mismatch, Stalled},
    Op::Sum,
    Quorum, Result,
    blocking::Group,
    rendezvous::MemoryStore,
    testing::{Rank, Ranks},
};
use serde::{Deserialize, Serialize};
use std::{cell::RefCell, env, thread, time::Duration};

const STEPS: u64 = 20;
const ITEMS: u64 = 100;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
struct State {
    step: u64,
    total: u64,
}

impl State {
    fn first() -> Self {
        Self { step: 0, total: 7 }
    }

    /// What one process computes, with no group.
    fn last() -> Self {
        let total = (0..STEPS).fold(7, |total, _| (0..ITEMS).map(|item| total % 1000 + item).sum());
        Self { step: STEPS, total }
    }
}

type Mischief = Box<dyn FnMut(&mut Group, u64) -> Result<()>>;

thread_local! {
    /// Runs before each step of this rank.
    static MISCHIEF: RefCell<Mischief> = RefCell::new(Box::new(|_, _| Ok(())));
}

fn take_step(group: &mut Group, now: &State) -> Result<State> {
    MISCHIEF.with_borrow_mut(|mischief| mischief(group, now.step))?;
    let items = (0..ITEMS).skip(group.rank()).step_by(group.size());
    let total = group.allreduce_one(items.map(|item| now.total % 1000 + item).sum(), Sum)?;
    Ok(State { step: now.step + 1, total })
}

/// Whether the error is a lost rank or link. Any other, such as a `Mismatch`, would come again.
fn is_loss(error: &Error) -> bool {
    matches!(error.kind(), Exited | Left | Frozen | Stalled)
}

fn train(group: &mut Group) -> Result<State> {
    // The last two states. A newcomer has none, and nor has anyone at the start.
    let mut kept = Vec::new();
    loop {
        match advance(group, &mut kept) {
            Err(error) if is_loss(&error) => {
                eprintln!("{error}");
                group.shrink()?;
            }
            outcome => return outcome,
        }
    }
}

fn advance(group: &mut Group, kept: &mut Vec<State>) -> Result<State> {
    let mut now = catch_up(group, kept)?;
    while now.step < STEPS {
        let next = take_step(group, &now)?;
        *kept = vec![now, next.clone()];
        now = if group.grow()? > 0 { catch_up(group, kept)? } else { next };
    }
    Ok(now)
}

/// Gives every rank the state of the last step that all have finished.
fn catch_up(group: &mut Group, kept: &mut Vec<State>) -> Result<State> {
    let step = group.agree_on_step(kept.last().map(|state| state.step))?;
    let mine = kept.iter().find(|state| Some(state.step) == step);
    let holders = group.allgather_one(mine.is_some())?;
    let state = match holders.iter().position(|&holds| holds) {
        Some(root) => group.broadcast_value(mine, root)?,
        None => State::first(),
    };
    *kept = vec![state.clone()];
    Ok(state)
}

fn found(store: MemoryStore) -> Result<Group> {
    let mut group = Group::builder(0, 1).connect(store)?;
    group.grow_to(Quorum::new(8, 4, Duration::from_secs(60))?)?;
    Ok(group)
}

#[test]
fn every_recipe_is_printed_as_it_is_run() {
    let squeeze = |text: &str| String::from_iter(text.split_whitespace());
    let run =
        squeeze(concat!(include_str!("recipes.rs"), include_str!("../../../examples/sharded.rs")));
    let blocks = include_str!("../../../docs/elastic.md").split("```rust,ignore").skip(1);
    let recipes = Vec::from_iter(blocks.map(|rest| rest.split_once("```").unwrap().0));
    assert!(!recipes.is_empty());
    for recipe in recipes {
        assert!(run.contains(&squeeze(recipe)), "no test runs this recipe:{recipe}");
    }
}

#[test]
fn the_loop_goes_on_with_the_survivors_state_when_rank_0_is_replaced() {
    let body = |rank: Rank| {
        let is_replacement = env::var_os("ALLHANDS_JOIN").is_some();
        let mut group = Group::from_env().unwrap();
        MISCHIEF.set(Box::new(move |group, step| {
            assert!(!is_replacement || step >= 5, "the job has started again");
            if rank.rank() == 0 && !is_replacement && step == 5 {
                kill_self();
            }
            if step == 10 && group.size() == 2 {
                // The unreceived message makes this call wait for the replacement and yet refuse it.
                // So it is the recipe's own `grow` that admits it.
                let peer = 1 - group.rank();
                group.send(&[0_u8], peer, 0)?;
                group.grow_to(Quorum::new(3, 3, Duration::MAX)?).unwrap_err();
                group.recv::<u8>(peer, 0)?;
            }
            Ok(())
        }));
        assert_eq!(train(&mut group).unwrap(), State::last());
        assert_eq!((group.size(), group.rank() == 0), (3, is_replacement));
    };
    supervise(3, body, |launcher| {
        let mut ranks = launcher.start_all();
        ranks[0].wait();
        ranks[0] = launcher.env("ALLHANDS_JOIN", "1").env("ALLHANDS_REPLACES", "0").start(0);
        assert_pass(&mut ranks, &[]);
    });
}

#[test]
fn the_loop_stops_at_a_mismatch() {
    Ranks::new(3).threads(|rank| {
        let mut group = rank.connect_blocking().unwrap();
        MISCHIEF.set(Box::new(move |group, _| {
            meet(&rank, "caught up");
            if group.rank() == 1 { group.barrier() } else { Ok(()) }
        }));
        assert_verdict(train(&mut group), Mismatch, &[1]);
    });
}

#[test]
fn a_lone_founder_waits_for_its_quorum() {
    let store = MemoryStore::new();
    thread::scope(|scope| {
        for _ in 1..8 {
            scope.spawn(|| {
                let mut group = Group::builder(0, 1).join(store.clone()).unwrap();
                assert_eq!(group.allreduce_one(1, Sum).unwrap(), 8);
            });
        }
        assert_eq!(found(store.clone()).unwrap().allreduce_one(1, Sum).unwrap(), 8);
    });
}
