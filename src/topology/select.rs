//! Which algorithm runs, and every threshold. A choice depends only on the call's signature and the
//! topology, so all ranks make the same one, unless it says otherwise.

use super::Topology;
use crate::reduce::Reduction;
pub(crate) use crate::types::Algorithm;
use allhands_transports::shared::ShmSlots;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// `allreduce_many` reduces its packed slices once they fill this much.
pub(crate) const PACK: usize = 256 * KIB;
/// A rank copies its own part this much at a time, in the gaps between transfers.
pub(crate) const GAP: usize = 32 * KIB;
/// Half floats are widened this many at a time.
pub(crate) const WIDENED: usize = MIB;
/// The most that a pipeline keeps in flight, which is enough for 2 GB/s at 4 ms.
const IN_FLIGHT: usize = 8 * MIB;
/// The least slice that is worth an owner of its own.
const LEAST_SLICE: usize = 16 * KIB;

/// For a team of `size` that talks over links.
#[inline]
pub(crate) fn allreduce(
    topology: &Topology,
    size: usize,
    bytes: usize,
    reduction: &Reduction<'_>,
) -> Algorithm {
    let partials = reduction.allows_partials();
    match topology.tuning.algorithm {
        Some(Algorithm::Doubling | Algorithm::Halving) if !partials => {
            Algorithm::ReduceScatterAllgather
        }
        Some(forced) => forced,
        // Two ranks send the same bytes either way, so one step wins while they fit the cache.
        None if size == 2 && bytes <= 768 * KIB => Algorithm::OneShot,
        None if topology.is_oversubscribed() && size <= 16 && bytes <= 128 * KIB => {
            Algorithm::ReduceBroadcast
        }
        None if size <= 8 && bytes * (size - 1) <= 32 * KIB => Algorithm::OneShot,
        None if partials && bytes <= 16 * KIB => Algorithm::Doubling,
        None if partials && size > 8 && bytes <= (size * 32 * KIB).min(4 * MIB) => {
            Algorithm::Halving
        }
        None => Algorithm::ReduceScatterAllgather,
    }
}

/// Whether a host reduces in its slots, and if so whether each rank owns a slice.
#[inline]
pub(crate) fn slots_allreduce(
    topology: &Topology,
    bytes: usize,
    width: usize,
) -> Option<Algorithm> {
    let size = topology.host.size();
    match topology.tuning.algorithm {
        // A slice of a block, rounded up to whole elements and lines, must fit a part.
        _ if width + 64 + slot_block(topology) / size > ShmSlots::part_capacity(size) => None,
        Some(forced) => Some(forced)
            .filter(|it| matches!(it, Algorithm::OneShot | Algorithm::ReduceScatterAllgather)),
        None if bytes * (size - 1) <= 16 * KIB => Some(Algorithm::OneShot),
        None => Some(Algorithm::ReduceScatterAllgather),
    }
}

/// Whether the three phases of a two-level allreduce overlap, block by block.
pub(crate) fn pipelines_two_levels(topology: &Topology, bytes: usize) -> bool {
    topology
        .tuning
        .algorithm
        .map_or(bytes > 128 * KIB, |forced| forced == Algorithm::ReduceScatterAllgather)
}

/// In `allreduce_many`, a slice this long is reduced where it lies, and shorter ones are packed.
/// Among ranks that spin in one host, a call costs less than copying more would.
pub(crate) fn unpacked(topology: &Topology) -> usize {
    if topology.is_one_host() && !topology.is_oversubscribed() { 16 * KIB } else { 128 * KIB }
}

/// How many of `size` ranks own a slice of `bytes`.
pub(crate) fn owners(topology: &Topology, size: usize, bytes: usize) -> usize {
    if topology.tuning.algorithm.is_some() {
        size
    } else {
        // More owners than can run at once would only add to what the caches must hold.
        bytes
            .div_ceil(LEAST_SLICE)
            .clamp(1, size.min(topology.oversubscribed_cores.unwrap_or(size)))
    }
}

/// The bytes that one rank sends one peer at a time, when `peers` do so at once. Finishing such a
/// piece before starting the next keeps it in the cache.
pub(crate) fn piece(topology: &Topology, peers: usize) -> usize {
    let largest = match peers {
        _ if topology.multi_host => 128 * KIB,
        ..=2 => 512 * KIB,
        3..=8 => 256 * KIB,
        _ => 128 * KIB,
    };
    topology.tuning.block.unwrap_or((IN_FLIGHT / 2 / peers.max(1)).min(largest)).max(1)
}

/// How many blocks of `bytes` are sent before the first is waited for.
pub(crate) fn lag(topology: &Topology, bytes: usize) -> usize {
    if topology.multi_host { (IN_FLIGHT / bytes.max(1)).clamp(2, 32) - 1 } else { 0 }
}

/// The bytes in one post in a slot. Ranks that take turns on a core pay for every round.
#[inline]
pub(crate) fn slot_block(topology: &Topology) -> usize {
    topology
        .tuning
        .block
        .unwrap_or(if topology.is_oversubscribed() { 512 * KIB } else { 128 * KIB })
        .clamp(1, ShmSlots::CAPACITY / 2)
}

/// The bytes in one block of a pair in place. A call's first and last two blocks take an extra pass, so
/// short blocks suit a run of middling calls.
pub(crate) fn pair_block(topology: &Topology) -> usize {
    slot_block(topology) / 2
}

/// Whether an allgather takes log n steps instead of one.
pub(crate) fn allgather_doubles(topology: &Topology, total: usize) -> bool {
    let size = topology.all.size();
    let small = total <= size * KIB && size > 8
        || topology.is_oversubscribed() && size > 2 && total <= 64 * KIB;
    topology.tuning.algorithm.map_or(small && !topology.is_one_host(), |it| {
        matches!(it, Algorithm::Doubling | Algorithm::Halving)
    })
}

/// Whether a broadcast within one host uses the slots, where the root writes once for all.
#[inline]
pub(crate) fn broadcasts_in_slots(topology: &Topology, bytes: usize) -> bool {
    topology.tuning.algorithm.map_or(bytes > 4 * KIB && topology.all.size() > 2, |forced| {
        forced == Algorithm::ReduceScatterAllgather
    })
}

/// Whether an alltoall takes its peers one by one, which a network's latency would make slow. With
/// uneven parts, ranks may choose differently.
#[inline]
pub(crate) fn alltoall_pairs_up(topology: &Topology, longest: usize) -> bool {
    !topology.multi_host && longest > piece(topology, 1)
}

/// Whether an output of `bytes` is written past the caches, which it would only flush. `memcpy`
/// cannot tell, since it sees one piece at a time. Ranks may choose differently.
#[inline]
pub(crate) fn spills(topology: &Topology, bytes: usize) -> bool {
    bytes >= topology.tuning.block.map_or(8 * MIB, |block| block.saturating_mul(4))
}

/// Whether a scatter broadcasts all the parts.
#[inline]
pub(crate) fn scatter_broadcasts(topology: &Topology, total: usize) -> bool {
    let size = topology.all.size();
    !topology.is_one_host() && total <= KIB && radix(topology, size, total) < size - 1
}

/// The children of each rank in a tree of `size`. A chain sends each byte once, and a wide tree is shallow.
#[inline]
pub(crate) fn radix(topology: &Topology, size: usize, bytes: usize) -> usize {
    match topology.tuning.algorithm {
        Some(Algorithm::OneShot | Algorithm::ReduceBroadcast) => size,
        Some(Algorithm::Doubling | Algorithm::Halving) => 2,
        Some(Algorithm::ReduceScatterAllgather) => 1,
        // On loopback a hop costs no more than a send, which takes the sender microseconds.
        None if bytes <= 16 * KIB && topology.largest_host == 1 && !topology.multi_host => 2,
        None if bytes <= 16 * KIB => 8,
        None if bytes >= size * 256 * KIB => 1,
        None => 2,
    }
}
