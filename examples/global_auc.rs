//! A classifier's AUC over all ranks, without moving any scores.
//!
//! Each rank counts its positive and negative examples in buckets of score. The histograms are
//! summed, and the AUC follows from the totals.
//!
//! ```sh
//! cargo build --release --example global_auc
//! allhands run -n 2 -- target/release/examples/global_auc
//! ```

use allhands::{Op::Sum, blocking::Group};
use anyhow::{Result, ensure};

/// Positives and negatives in each bucket, from low scores to high. These stand in for a model's
/// output, and are dealt out among the ranks.
const SHARDS: [([u64; 4], [u64; 4]); 2] =
    [([0, 1, 1, 2], [2, 1, 0, 0]), ([1, 0, 1, 1], [1, 1, 1, 1])];

fn main() -> Result<()> {
    let mut group = Group::from_env()?;
    let (mut positives, mut negatives) = histograms(group.rank(), group.size());
    let (ordered, pairs) = global_auc(&mut group, &mut positives, &mut negatives)?;
    if group.rank() == 0 {
        println!("AUC {ordered}/{pairs} = {:.6}", ordered / pairs);
    }
    Ok(())
}

/// One rank's positives and negatives.
pub fn histograms(rank: usize, size: usize) -> ([u64; 4], [u64; 4]) {
    let mine = || SHARDS.iter().skip(rank).step_by(size);
    let positives = std::array::from_fn(|bucket| mine().map(|shard| shard.0[bucket]).sum());
    let negatives = std::array::from_fn(|bucket| mine().map(|shard| shard.1[bucket]).sum());
    (positives, negatives)
}

/// Of all pairs of a positive and a negative, how many are in the right order, and how many there
/// are. A pair in one bucket counts as half right.
pub fn global_auc(
    group: &mut Group,
    positives: &mut [u64],
    negatives: &mut [u64],
) -> Result<(f64, f64)> {
    group.allreduce_many(&mut [&mut *positives, &mut *negatives], Sum)?;

    let (mut ordered, mut negatives_below) = (0.0, 0.0);
    for (&positive, &negative) in positives.iter().zip(&*negatives) {
        ordered += positive as f64 * (negatives_below + negative as f64 / 2.0);
        negatives_below += negative as f64;
    }
    let pairs = positives.iter().sum::<u64>() as f64 * negatives_below;
    ensure!(pairs > 0.0, "the AUC needs at least one positive and one negative example");
    Ok((ordered, pairs))
}
