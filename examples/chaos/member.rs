//! A process that keeps track of who is who while its group shrinks and grows.

use crate::work::Work;
use allhands::{Result, blocking::Group};
use fastrand::Rng;

/// A process keeps its id for life: its first rank, or for a newcomer one of the numbers after.
pub type Id = usize;

/// The variable that gives a newcomer its id.
pub const ID: &str = "CHAOS_ID";

pub struct Member {
    pub group: Group,
    pub work: Work,
    /// Who has each rank, as far as this member can tell from the former ranks alone.
    pub ids: Vec<Option<Id>>,
    id: Id,
    rng: Rng,
}

impl Member {
    pub fn new(group: Group, work: Work, id: Id, seed: u64) -> Self {
        Self { group, work, ids: Vec::new(), id, rng: Rng::with_seed(!seed).fork() }
    }

    /// Checks that the members are those expected. Returns an `Rng` that is the same for all.
    pub fn roll_call(&mut self) -> Result<Rng> {
        let told = self.group.allgather_one([self.id, self.rng.usize(..)])?;
        assert_eq!(told[self.group.rank()][0], self.id);
        let ids: Vec<Option<Id>> = told.iter().map(|[id, _]| Some(*id)).collect();
        let as_expected = self.ids.iter().zip(&ids).all(|(old, new)| old.is_none() || old == new);
        assert!(as_expected, "expected the members {:?}, but found {ids:?}", self.ids);
        self.ids = ids;
        Ok(Rng::with_seed(told[0][1] as u64))
    }

    /// The members, after a roll call.
    pub fn members(&self) -> Vec<Id> {
        self.ids.iter().flatten().copied().collect()
    }

    pub fn shrink(&mut self) -> Result<()> {
        self.group.shrink().map(|()| self.renumber())
    }

    /// Returns whether the group changed.
    pub fn grow(&mut self) -> Result<bool> {
        let changed = self.group.admit(None)?.regrouped;
        if changed {
            self.renumber();
        }
        Ok(changed)
    }

    fn renumber(&mut self) {
        let former = self.group.former_ranks();
        self.ids = former.iter().map(|&rank| *self.ids.get(rank?)?).collect();
        self.work = Work::new(self.work.longest);
        println!("regrouped from {former:?}");
    }
}
