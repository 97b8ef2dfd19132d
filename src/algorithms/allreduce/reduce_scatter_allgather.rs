//! Each rank owns a slice of every block: it receives that slice from all, folds it in rank order,
//! and sends the result to all.
//!
//! For long buffers: two steps a block and 2 b (n - 1) / n bytes, which is the least possible. With
//! one owner it is a reduce and a broadcast, which has the fewest messages. With two levels, a host's leaders own
//! slices of the block, and each cuts its slice again among the other hosts' leaders.
//!
//! The stages of different blocks overlap. At each tick a stage takes the block that the stage
//! before it had `lag` ticks ago, so that many blocks are in flight on a network with latency.

use super::{
    Buffer::{self, *},
    Flow, Kernel, RankSet, Steps,
    shapes::{block, blocks, slice_size, whole},
};
use std::ops::Range;

pub(super) struct Level<'a> {
    /// `None` if this rank owns nothing at the level before.
    pub team: Option<&'a RankSet>,
    /// The first so many of the team own slices.
    pub owners: usize,
    pub lag: usize,
}

/// A level's work on one block.
struct Cut<'a> {
    team: &'a RankSet,
    owners: usize,
    range: Range<usize>,
    slice: usize,
    /// Where the others' parts of this rank's slice land in the scratch, and how far apart.
    landing: usize,
    stride: usize,
    source: Buffer,
}

impl Cut<'_> {
    fn slice(&self, position: usize) -> Range<usize> {
        block(&self.range, self.slice, position)
    }

    fn slot(&self, position: usize) -> usize {
        self.landing + (position - usize::from(position > self.team.me)) * self.stride
    }

    fn scatter(&self, steps: &mut Steps<'_>) {
        for (position, peer) in self.team.others() {
            if position < self.owners {
                steps.send(peer, self.source, self.slice(position));
            }
            if self.team.me < self.owners {
                steps.recv(
                    peer,
                    Scratch,
                    self.slot(position)..self.slot(position) + self.slice(self.team.me).len(),
                );
            }
        }
    }

    fn fold(&self, steps: &mut Steps<'_>, kernel: &dyn Kernel, ranks: usize) {
        let mine = self.slice(self.team.me);
        steps.fold(
            kernel,
            mine.clone(),
            self.team.size(),
            (self.team.me, self.source, mine.start),
            |at| self.slot(at),
            ranks,
        );
    }

    /// In place this overwrites slices that were sent, which their owners must have had to answer.
    fn gather(&self, steps: &mut Steps<'_>) {
        for (position, peer) in self.team.others() {
            if self.team.me < self.owners {
                steps.send(peer, Output, self.slice(self.team.me));
            }
            if position < self.owners {
                steps.recv(peer, Output, self.slice(position));
            }
        }
    }
}

pub(super) async fn reduce_scatter_allgather(
    steps: &mut Steps<'_>,
    levels: &[Level<'_>],
    size: usize,
    kernel: &dyn Kernel,
) -> Flow {
    let (all, width, depth) = (0..steps.output.len(), kernel.width(), levels.len());
    let size = whole(size.min(all.len()), width);
    let count = blocks(all.len(), size);
    let lag = |level: usize| levels[level].lag.min(count - 1);
    // Each level's first byte in the scratch, and the bytes for one peer's part of one block.
    let (mut areas, mut longest, mut end) = ([(0, 0); 2], size, 0);
    for (at, level) in levels.iter().enumerate() {
        longest = slice_size(longest, level.owners, width);
        areas[at] = (end, longest.next_multiple_of(64));
        let owning = level.team.filter(|team| team.me < level.owners);
        end += owning.map_or(0, |team| (lag(at) + 1) * (team.size() - 1) * areas[at].1);
    }
    steps.reserve(end)?;
    let cut = |level: usize, index: usize| {
        let mut range = block(&all, size, index);
        if level == 1 {
            range =
                block(&range, slice_size(range.len(), levels[0].owners, width), levels[0].team?.me);
        }
        let (team, owners, (start, stride)) =
            (levels[level].team?, levels[level].owners, areas[level]);
        let landing = start + index % (lag(level) + 1) * (team.size() - 1) * stride;
        let (slice, source) =
            (slice_size(range.len(), owners, width), if level == 0 { Input } else { Output });
        Some(Cut { team, owners, range, slice, landing, stride, source })
    };

    // Stages scatter down through the levels, then gather back up.
    let level_of = |stage: usize| stage.min(2 * depth - 1 - stage);
    let delay = |stage: usize| (0..stage).map(|earlier| lag(level_of(earlier))).sum::<usize>();
    let ticket = |index: usize, stage: usize| (index + delay(stage)) * 2 * depth + stage;
    for tick in 0..count + delay(2 * depth - 1) {
        for stage in 0..2 * depth {
            let Some(index) = tick.checked_sub(delay(stage)).filter(|&index| index < count) else {
                continue;
            };
            if stage > 0 {
                steps.wait(ticket(index, stage - 1)).await?;
            }
            if let Some(cut) = (1..=depth)
                .contains(&stage)
                .then(|| cut(stage - 1, index))
                .flatten()
                .filter(|it| it.team.me < it.owners)
            {
                cut.fold(steps, kernel, if stage == depth { steps.topology.all.size() } else { 1 });
            }
            steps.ticket = ticket(index, stage);
            match cut(level_of(stage), index) {
                Some(cut) if stage < depth => cut.scatter(steps),
                Some(cut) => cut.gather(steps),
                None => {}
            }
        }
    }
    steps.finish().await
}
