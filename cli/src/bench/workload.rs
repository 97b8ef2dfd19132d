//! The buffers of one collective at one size: how to call it, and what it must give.

use super::Options;
use super::collective::{Collective, Collective::*, Shares};
use super::sample::{self, Sample};
use allhands::{Op, blocking::Group};
use anyhow::{Context, Result};
use std::{iter, mem};

const ROOT: usize = 0;
const TAG: u32 = 0;

pub struct Workload<T> {
    collective: Collective,
    op: Op,
    rank: usize,
    size: usize,
    /// The length of each rank's share, or of each tensor.
    counts: Vec<usize>,
    /// For all-to-all, what comes from each rank.
    incoming: Vec<usize>,
    input: Vec<T>,
    /// Also the buffer of a call that works in place.
    output: Vec<T>,
}

impl<T: Sample> Workload<T> {
    /// As in nccl-tests, `bytes` is the size of the whole: an allgather's output, say. It is
    /// rounded up to whole elements and even shares. The buffers start as zeroes, which repeated
    /// reductions leave as they are.
    pub fn new(
        group: &Group,
        options: &Options,
        collective: Collective,
        bytes: usize,
    ) -> Result<Self> {
        let (rank, size, count) = (group.rank(), group.size(), bytes.div_ceil(size_of::<T>()));
        let counts = match collective.shares() {
            Shares::Even => vec![count.div_ceil(size); size],
            Shares::Uneven => apportion(count, (1..=size).collect()),
            // Like a model's layers: sizes over four orders of magnitude.
            _ if collective == AllreduceMany => {
                apportion(count, (0..options.tensors).map(|i| 1 << (i * 5 % 14)).collect())
            }
            Shares::Whole => vec![count],
        };
        let (whole, share) = (counts.iter().sum(), counts.get(rank).copied().unwrap_or(0));
        let at_root = if rank == ROOT { whole } else { 0 };
        let (input, output) = match collective {
            Allreduce | AllreduceMany | Reduce | Broadcast | Barrier => (0, whole),
            AllreduceInto | PingPong => (whole, whole),
            ReduceScatter | ReduceScatterv => (whole, share),
            Allgather | Allgatherv => (share, whole),
            Gather | Gatherv => (share, at_root),
            Scatter | Scatterv => (at_root, share),
            Alltoall | Alltoallv => (whole, share * size),
        };
        let op = if collective.reduces() { options.op } else { Op::Sum };
        let (input, output, incoming) = (zeroes(input)?, zeroes(output)?, vec![share; size]);
        Ok(Self { collective, op, rank, size, counts, incoming, input, output })
    }

    pub fn count(&self) -> usize {
        self.counts.iter().sum()
    }

    pub fn call(&mut self, group: &mut Group, times: u64) -> allhands::Result<()> {
        let Self { collective, op, rank, size, .. } = *self;
        let (input, output, counts) = (&self.input[..], &mut self.output[..], &self.counts[..]);
        if collective == AllreduceMany {
            let mut tensors = split(output, counts);
            return (0..times).try_for_each(|_| group.allreduce_many(&mut tensors, op));
        }
        // The last rank is the likeliest to be on another host than the first.
        let last = size - 1;
        (0..times).try_for_each(|_| match collective {
            Allreduce | AllreduceMany => group.allreduce(output, op),
            AllreduceInto => group.allreduce_into(input, output, op),
            Reduce => group.reduce(output, op, ROOT),
            ReduceScatter => group.reduce_scatter(input, output, op),
            ReduceScatterv => group.reduce_scatterv(input, output, counts, op),
            Broadcast => group.broadcast(output, ROOT),
            Allgather => group.allgather_into(input, output),
            Allgatherv => group.allgatherv_into(input, output, counts),
            Gather => group.gather_into(input, output, ROOT),
            Gatherv => group.gatherv_into(input, output, counts, ROOT),
            Scatter => group.scatter(input, output, ROOT),
            Scatterv => group.scatterv(input, output, counts, ROOT),
            Alltoall => group.alltoall(input, output),
            Alltoallv => group.alltoallv_into(input, counts, output, &self.incoming),
            Barrier => group.barrier(),
            PingPong if rank == ROOT => {
                group.send(input, last, TAG)?;
                group.recv_into(output, last, TAG)
            }
            PingPong if rank == last => {
                group.recv_into(output, ROOT, TAG)?;
                group.send(output, ROOT, TAG)
            }
            PingPong => Ok(()),
        })
    }

    /// Puts in the values that `count_wrong` expects one call to have started from.
    pub fn fill(&mut self) {
        let in_place = matches!(self.collective, Allreduce | AllreduceMany | Reduce | Broadcast);
        let buffer = if in_place { &mut self.output } else { &mut self.input };
        for (index, element) in buffer.iter_mut().enumerate() {
            *element = T::from_whole(sample::input(self.op, self.rank, self.size, index));
        }
    }

    pub fn count_wrong(&self) -> u64 {
        let Self { op, rank, size, .. } = *self;
        let start = || self.counts[..rank].iter().sum::<usize>();
        let reduced = |start: usize| {
            let results = self.output.iter().zip(start..);
            results.filter(|&(&found, index)| !sample::is_reduction(found, op, size, index)).count()
        };
        // Takes the output's pieces in order, each as (its sender, its start there, its length).
        let moved = |pieces: &mut dyn Iterator<Item = (usize, usize, usize)>| {
            let expected = pieces.flat_map(|(from, start, length)| {
                (start..start + length)
                    .map(move |i| T::from_whole(sample::input(op, from, size, i)))
            });
            self.output.iter().zip(expected).filter(|(found, expected)| *found != expected).count()
        };
        let whole_of = |from| moved(&mut iter::once((from, 0, self.count())));
        let wrong = match self.collective {
            Reduce if rank != ROOT => whole_of(rank),
            Allreduce | AllreduceInto | AllreduceMany | Reduce => reduced(0),
            ReduceScatter | ReduceScatterv => reduced(start()),
            PingPong if rank != ROOT && rank != size - 1 => 0,
            Broadcast | PingPong | Barrier => whole_of(ROOT),
            Allgather | Allgatherv | Gather | Gatherv => {
                moved(&mut (0..size).map(|from| (from, 0, self.counts[from])))
            }
            Scatter | Scatterv => moved(&mut iter::once((ROOT, start(), self.counts[rank]))),
            Alltoall | Alltoallv => {
                moved(&mut (0..size).map(|from| (from, start(), self.counts[rank])))
            }
        };
        wrong as u64
    }
}

fn zeroes<T: Sample>(length: usize) -> Result<Vec<T>> {
    let mut buffer = Vec::new();
    let bytes = length * size_of::<T>();
    buffer.try_reserve_exact(length).with_context(|| format!("no memory for {bytes} bytes"))?;
    buffer.resize(length, T::default());
    Ok(buffer)
}

/// Shares `total` out in proportion to `weights`.
fn apportion(total: usize, weights: Vec<usize>) -> Vec<usize> {
    let all = weights.iter().sum::<usize>() as u128;
    let (mut weight_so_far, mut start) = (0, 0);
    let share = |weight| {
        weight_so_far += weight as u128;
        let end = (total as u128 * weight_so_far / all) as usize;
        end - mem::replace(&mut start, end)
    };
    weights.into_iter().map(share).collect()
}

fn split<'a, T>(mut buffer: &'a mut [T], counts: &[usize]) -> Vec<&'a mut [T]> {
    counts.iter().filter_map(|&count| buffer.split_off_mut(..count)).collect()
}
