//! Making groups out of a group, with no store.

use super::{Group, Seat};
use crate::{Result, types::signature::Operation};
use std::sync::Arc;

impl Group {
    /// Makes a new group of the ranks that give the same `colour`, numbered by `key` and then by
    /// their rank here. Every rank must call it. A rank with no use for its group can drop it.
    ///
    /// Each group has its own links and its own order of calls, so calls on two groups can run at
    /// the same time. A failure poisons every group that holds a rank at fault. The others go on
    /// until one of their ranks leaves or starts to [`shrink`](Self::shrink), and then give the same cause.
    pub async fn split(&mut self, colour: u64, key: i64) -> Result<Self> {
        let (salt, options) = (self.number.to_le_bytes(), self.claim_options());
        let choices = self.allgather_as(options, Operation::Split, &[[colour, key as u64]]).await?;
        let mut ranks: Vec<usize> =
            (0..self.size()).filter(|&rank| choices[rank][0] == colour).collect();
        ranks.sort_by_key(|&rank| choices[rank][1] as i64);
        let watch = self.watch();
        let roster = watch
            .roster
            .derive(&salt, ranks.iter().map(|&rank| watch.roster.members[rank].clone()).collect());
        let seat = Seat { store: None, ..self.seat.clone() };
        let mut group = Self::unformed(seat, Arc::new(roster), watch.family.clone())?;
        // A verdict from before the new group joined the family has not reached it.
        watch.fail_family();
        group.wire().await?;
        group.lineage.former = ranks.into_iter().map(Some).collect();
        Ok(group)
    }

    /// Makes a second group of the same ranks. See [`split`](Self::split).
    pub async fn duplicate(&mut self) -> Result<Self> {
        self.split(0, 0).await
    }
}
