//! Making groups out of a group, with no store.

use super::{Group, Options, call::check};
use crate::{
    Mesh, Result,
    runtime::{self, Id},
    types::signature::{Operation, Signature},
};

/// A name for a group, from what its members know of it.
fn name(kind: &str, numbers: impl IntoIterator<Item = u64>) -> Id {
    let kind = runtime::derive_id(Id::default(), [kind]);
    runtime::derive_id(kind, numbers.into_iter().map(u64::to_le_bytes))
}

impl Group {
    /// Makes a new group of the ranks that give the same `colour`, numbered by `key` and then by
    /// their rank here. Every rank must call it. A rank with no use for its group can drop it.
    ///
    /// Each group has its own order of calls, so calls on two groups can run at the same time. It
    /// makes its links as it uses them, and until then costs no descriptor and no thread.
    ///
    /// A failure poisons every group that holds a rank at fault. The others go on until one of their
    /// ranks leaves or starts to [`shrink`](Self::shrink), and then give the same cause.
    pub fn split(&mut self, colour: u64, key: i64) -> impl Future<Output = Result<Self>> {
        let options = self.claim_options();
        async move {
            let number = self.number;
            let choices = self
                .allgather_as(options.clone(), Operation::Split, &[[colour, key as u64]])
                .await?;
            let mut ranks =
                Vec::from_iter((0..self.size()).filter(|&rank| choices[rank][0] == colour));
            ranks.sort_by_key(|&rank| choices[rank][1] as i64);
            self.make(options, name("split", [number, colour]), &ranks).await
        }
    }

    /// Makes a second group of the same ranks. See [`split`](Self::split).
    pub fn duplicate(&mut self) -> impl Future<Output = Result<Self>> {
        self.split(0, 0)
    }

    /// Makes a new group of `ranks`, numbered in that order. Each of them calls it with the same list,
    /// and no other rank takes part. It waits for nobody, so a list that differs shows only as ranks
    /// that never enter a call. Otherwise it is like [`split`](Self::split).
    ///
    /// ```
    /// allhands::testing::Ranks::new(4).threads(|rank| {
    ///     let mut group = rank.connect_blocking().unwrap();
    ///     if group.rank() >= 2 {
    ///         let mut pair = group.subgroup(&[3, 2]).unwrap();
    ///         assert_eq!(pair.allgather_one(group.rank()).unwrap(), [3, 2]);
    ///     }
    /// });
    /// ```
    pub fn subgroup(&mut self, ranks: &[usize]) -> impl Future<Output = Result<Self>> {
        let (options, operation) = (self.claim_options(), Operation::Subgroup);
        async move {
            ranks.iter().try_for_each(|&rank| self.check_rank(operation, "member", rank))?;
            let mut sorted = ranks.to_vec();
            sorted.sort_unstable();
            let twice = sorted.windows(2).find(|pair| pair[0] == pair[1]);
            check(twice.is_none(), operation, || {
                format!("rank {} is listed twice", twice.map_or(0, |it| it[0]))
            })?;
            check(ranks.contains(&self.rank()), operation, || {
                format!("only members call it, and rank {} is not listed", self.rank())
            })?;
            let list = name("subgroup", ranks.iter().map(|&rank| rank as u64));
            let count = self.subgroups.entry(list).or_default();
            *count += 1;
            let name = runtime::derive_id(list, [count.to_le_bytes()]);
            self.make(options, name, ranks).await
        }
    }

    async fn make(&mut self, options: Options, name: Id, ranks: &[usize]) -> Result<Self> {
        let mut group = self.derive(name, ranks, false)?;
        if self.context.settings.mesh == Some(Mesh::Full) {
            group.number = 0;
            let call = group
                .begin(options, Signature::new(Operation::Connect), Operation::Connect, 0)
                .await;
            let linked = async {
                let call = call?;
                let flow = call.group.engine.link_all().await;
                call.finish(flow).await
            };
            // The caller never gets to see the numbers of the new group.
            let here = |error: crate::Error| {
                let culprits = error.culprits().iter().map(|&rank| ranks[rank]).collect();
                self.scope()
                    .failure()
                    .unwrap_or_else(|| error.blaming(culprits))
                    .during("making a group")
            };
            linked.await.map_err(here)?;
        }
        Ok(group)
    }
}
