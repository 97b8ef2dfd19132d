//! Allreduce and barrier: from the topology to one of the algorithms in this folder.

mod butterfly;
mod one_shot;
mod pair_in_place;
mod reduce_scatter_allgather;
mod slots;

pub(crate) use slots::{quick_allreduce, quick_fold};

use super::{
    Reduction,
    broadcast::in_slots,
    select::{self, Algorithm},
    shapes::{block, blocks},
};
use crate::{
    Op,
    progress::{Flow, RankSet, Scratch, Steps},
    reduce::{Data, Received, Scalar, kernel, narrow, widen},
};
use allhands_transports::copy;
use bytemuck::{cast_slice, cast_slice_mut};
use reduce_scatter_allgather::{Level, reduce_scatter_allgather};

pub(crate) async fn allreduce(steps: &mut Steps<'_>, reduction: &Reduction<'_>) -> Flow {
    let (topology, bytes, kernel) = (steps.topology, steps.output.len(), reduction.kernel);
    if topology.all.size() == 1 {
        steps.engine.algorithm = "copy";
        steps.copy(0..bytes, 0);
        return Ok(());
    }
    if topology.is_one_host() {
        match select::slots_allreduce(topology, bytes, kernel.width()) {
            Some(Algorithm::OneShot) => {
                return slots::one_shot(steps, kernel, topology.all.size()).await;
            }
            Some(_) if topology.host.size() == 2 => {
                return pair_in_place::pair_in_place(steps, kernel).await;
            }
            Some(_) => return slots::reduce_scatter_allgather(steps, kernel).await,
            None => {}
        }
    }
    match reduction.half {
        _ if !topology.is_two_level() || reduction.ordered => {
            over_links(steps, &topology.all, reduction).await
        }
        Some(half) => widened(steps, half).await,
        None => two_level(steps, reduction).await,
    }
}

pub(crate) async fn barrier(steps: &mut Steps<'_>) -> Flow {
    let kernel = kernel(Scalar::U8, Op::Or).expect("bytes have a bitwise or");
    allreduce(&mut steps.over(None, &mut []), &Reduction { kernel, ordered: false, half: None })
        .await
}

async fn over_links(steps: &mut Steps<'_>, team: &RankSet, reduction: &Reduction<'_>) -> Flow {
    let (topology, bytes, kernel) = (steps.topology, steps.output.len(), reduction.kernel);
    let owners = match select::allreduce(topology, team.size(), bytes, reduction) {
        Algorithm::OneShot => return one_shot::one_shot(steps, team, kernel).await,
        Algorithm::Doubling => return butterfly::butterfly(steps, team, kernel, false).await,
        Algorithm::Halving => return butterfly::butterfly(steps, team, kernel, true).await,
        Algorithm::ReduceBroadcast => 1,
        Algorithm::ReduceScatterAllgather => select::owners(topology, team.size(), bytes),
    };
    steps.engine.algorithm =
        if owners == 1 { "reduce-broadcast" } else { "reduce-scatter-allgather" };
    let piece = select::piece(topology, team.size());
    let level = Level { team: Some(team), owners, lag: select::lag(topology, piece * team.size()) };
    reduce_scatter_allgather(steps, &[level], piece * owners, kernel).await
}

/// Within each host, between hosts, and within each host again.
async fn two_level(steps: &mut Steps<'_>, reduction: &Reduction<'_>) -> Flow {
    let (topology, kernel) = (steps.topology, reduction.kernel);
    if select::pipelines_two_levels(topology, steps.output.len()) {
        let (hosts, leaders) = (topology.hosts.len(), topology.leaders);
        // Each leader's share of a block, of which it holds one from every rank of its host.
        let share = (select::piece(topology, hosts) * hosts)
            .min(2 * select::piece(topology, topology.largest_host));
        let within = Level { team: Some(&topology.host), owners: leaders, lag: 1 };
        let across = Level {
            team: topology.across.as_ref(),
            owners: hosts,
            lag: select::lag(topology, 2 * share),
        };
        steps.engine.algorithm = "two-level pipeline";
        return reduce_scatter_allgather(steps, &[within, across], share * leaders, kernel).await;
    }
    slots::one_shot(steps, kernel, 1).await?;
    steps.input = None;
    if let Some(leaders) = topology.across.as_ref().filter(|_| topology.host.me == 0) {
        over_links(steps, leaders, reduction).await?;
    }
    in_slots(steps, 0).await?;
    steps.engine.algorithm = "two-level";
    Ok(())
}

/// Half floats cross between hosts as f32 partial results, and are rounded once.
async fn widened(steps: &mut Steps<'_>, (half, op): (Scalar, Op)) -> Flow {
    let kernel = kernel(Scalar::F32, op).expect("f32 has every operation that half floats have");
    let (mut wide, all) = (std::mem::take(&mut steps.engine.wide), 0..steps.output.len());
    for index in 0..blocks(all.len(), 2 * select::WIDENED) {
        let range = block(&all, 2 * select::WIDENED, index);
        wide.resize(range.len() / 2, 0.0);
        if !range.is_empty() {
            widen(half, &steps.input.unwrap_or(steps.output)[range.clone()], &mut wide);
        }
        two_level(
            &mut steps.over(None, cast_slice_mut(&mut wide)),
            &Reduction { kernel, ordered: false, half: None },
        )
        .await?;
        if !range.is_empty() {
            narrow(half, &wide, &mut steps.output[range]);
        }
    }
    steps.engine.wide = wide;
    Ok(())
}

/// Reduces long slices where they lie, and short ones packed together in `pack`.
pub(crate) async fn allreduce_many<T: Data>(
    steps: &mut Steps<'_>,
    slices: &mut [&mut [T]],
    pack: &mut Scratch,
    reduction: &Reduction<'_>,
) -> Flow {
    let unpacked = select::unpacked(steps.topology);
    let is_short = |slice: &[T]| size_of_val(slice) < unpacked;
    pack.reserve(select::PACK + unpacked);
    let (mut first, mut filled) = (0, 0);
    for next in 0..=slices.len() {
        if filled >= select::PACK || next == slices.len() {
            allreduce(&mut steps.over(None, &mut pack.bytes()[..filled]), reduction).await?;
            let mut reduced = &*pack.bytes();
            for slice in slices[first..next].iter_mut().filter(|slice| is_short(slice)) {
                let (part, rest) = reduced.split_at(size_of_val(*slice));
                copy(Received::new(slice).bytes(), part);
                reduced = rest;
            }
            (first, filled) = (next, 0);
        }
        match slices.get_mut(next) {
            Some(slice) if is_short(slice) => {
                copy(&mut pack.bytes()[filled..][..size_of_val(*slice)], cast_slice(slice));
                filled += size_of_val(*slice);
            }
            Some(slice) => {
                allreduce(&mut steps.over(None, Received::new(slice).bytes()), reduction).await?
            }
            None => {}
        }
    }
    Ok(())
}
