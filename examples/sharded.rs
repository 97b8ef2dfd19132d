//! Training in the style of FSDP: each rank owns a shard of every layer, gathers the next layer while
//! it computes with this one, and gets back only its own share of the gradients.
//!
//! Every rank also keeps a copy of its left neighbour's shards. When one is killed, the survivors put
//! the model together again, share it out afresh and go on. The arithmetic is exact, so rank 0 can
//! check the outcome against one process.
//!
//! ```sh
//! cargo build --release --example sharded
//! allhands run -n 4 --min-ranks 2 -- target/release/examples/sharded --kill 2
//! ```

use allhands::{
    ErrorKind::{Exited, Frozen, Left, Stalled},
    Op::Sum,
    Result, Started,
    blocking::Group,
};
use anyhow::Context;
use clap::Parser;
use std::ops::Range;

const LAYERS: usize = 4;
const WIDTH: usize = 1000;
const BATCH: u64 = 24;
const STEPS: u64 = 40;

/// Trains a sharded model, and goes on if a rank dies.
#[derive(Parser)]
struct Options {
    /// The rank that dies halfway
    #[arg(long)]
    kill: Option<usize>,
}

/// For each layer, all of its weights or some of them.
type Layers = Vec<Vec<u64>>;

/// The state before a step: this rank's shards and its left neighbour's, each with its place.
#[derive(Clone)]
struct Snapshot {
    step: u64,
    shards: [(Range<usize>, Layers); 2],
}

fn main() -> anyhow::Result<()> {
    let mut group = Group::from_env()?;
    let dies = Options::parse().kill == Some(group.rank());
    let model = together(&mut group, |step| {
        if dies && step == STEPS / 2 {
            std::process::abort();
        }
    })?;
    if group.rank() == 0 {
        anyhow::ensure!(model == alone(), "the ranks differ from one process");
        println!("{} ranks agree with one process after {STEPS} steps", group.size());
    }
    Ok(())
}

/// Trains to the end, and calls `before` ahead of each step.
pub fn together(group: &mut Group, mut before: impl FnMut(u64)) -> anyhow::Result<Layers> {
    // A failed step may have finished on some ranks only, so the last two snapshots are kept.
    let mut kept = vec![share_out(group, 0, &first_model())];
    loop {
        let mut train = || {
            let (step, model) = assemble(group, &kept)?;
            let Some(model) = model else { return Ok(None) };
            // The old shards stay until every rank has its new ones.
            kept.retain(|snapshot| snapshot.step == step);
            kept.push(share_out(group, step, &model));
            for step in step..STEPS {
                before(step);
                let next = take_step(group, &kept[kept.len() - 1])?;
                kept.retain(|snapshot| snapshot.step == step);
                kept.push(next);
            }
            Result::<_>::Ok(assemble(group, &kept)?.1)
        };
        match train() {
            Ok(model) => {
                return model.context("two neighbours have died, and their shard with them");
            }
            // Only a lost rank or link is worth another try. Any other error would come again.
            Err(error) if matches!(error.kind(), Exited | Left | Frozen | Stalled) => {
                eprintln!("{error}");
            }
            Err(error) => return Err(error.into()),
        }
        group.shrink()?;
    }
}

fn take_step(group: &mut Group, now: &Snapshot) -> Result<Snapshot> {
    let (me, size, (place, shards)) = (group.rank(), group.size(), &now.shards[0]);
    let counts = Vec::from_iter((0..size).map(|rank| shard(rank, size).len()));
    let prefetch = |group: &mut Group, layer: usize| {
        let (mine, counts, mut whole) = (shards[layer].clone(), counts.clone(), vec![0; WIDTH]);
        let gather = move |group: &mut Group| {
            group.allgatherv_into(&mine, &mut whole, &counts).map(|()| whole)
        };
        group.label_owned(format!("weights {layer}")).start(gather)
    };
    let mut samples =
        Vec::from_iter((0..BATCH).skip(me).step_by(size).map(|it| hash(now.step * BATCH + it)));
    let (mut coming, mut reducing) = (Some(prefetch(group, 0)?), Vec::new());
    for layer in 0..LAYERS {
        let next = (layer + 1 < LAYERS).then(|| prefetch(group, layer + 1)).transpose()?;
        let weights = std::mem::replace(&mut coming, next).map_or(Ok(Vec::new()), Started::wait)?;
        let (gradient, counts, mut mine) =
            (compute(&weights, &mut samples), counts.clone(), vec![0; place.len()]);
        let reduce = move |group: &mut Group| {
            group.reduce_scatterv(&gradient, &mut mine, &counts, Sum).map(|()| mine)
        };
        reducing.push(group.label_owned(format!("gradients {layer}")).start(reduce)?);
    }
    let mut updated = shards.clone();
    for (weights, gradient) in updated.iter_mut().zip(reducing) {
        update(weights, &gradient.wait()?);
    }
    let left = (me + size - 1) % size;
    let copy = group.send_recv(&updated.concat(), (me + 1) % size, left, 0)?;
    let copy = copy.chunks(copy.len() / LAYERS).map(<[u64]>::to_vec).collect();
    Ok(Snapshot {
        step: now.step + 1,
        shards: [(place.clone(), updated), (shard(left, size), copy)],
    })
}

/// The last step that all have a snapshot for, and the model at that step if no shard is lost.
fn assemble(group: &mut Group, kept: &[Snapshot]) -> Result<(u64, Option<Layers>)> {
    let step = group.agree_on_step(kept.last().map(|last| last.step))?.unwrap_or(0);
    let snapshots = kept.iter().filter(|snapshot| snapshot.step == step);
    let mine = Vec::from_iter(snapshots.flat_map(|snapshot| snapshot.shards.clone()));
    let (mut model, mut found) = (vec![vec![0; WIDTH]; LAYERS], vec![false; WIDTH]);
    for (place, shards) in group.allgather_values(&mine)?.into_iter().flatten() {
        found[place.clone()].fill(true);
        for (layer, shard) in model.iter_mut().zip(shards) {
            layer[place.clone()].copy_from_slice(&shard);
        }
    }
    Ok((step, found.iter().all(|&it| it).then_some(model)))
}

fn share_out(group: &Group, step: u64, model: &Layers) -> Snapshot {
    let (me, size) = (group.rank(), group.size());
    let of = |rank| {
        (shard(rank, size), model.iter().map(|layer| layer[shard(rank, size)].to_vec()).collect())
    };
    Snapshot { step, shards: [me, (me + size - 1) % size].map(of) }
}

/// The same training in one process.
pub fn alone() -> Layers {
    let mut model = first_model();
    for step in 0..STEPS {
        let mut samples = Vec::from_iter((0..BATCH).map(|it| hash(step * BATCH + it)));
        for weights in &mut model {
            let gradient = compute(weights, &mut samples);
            update(weights, &gradient);
        }
    }
    model
}

fn shard(rank: usize, size: usize) -> Range<usize> {
    WIDTH * rank / size..WIDTH * (rank + 1) / size
}

fn first_model() -> Layers {
    (0..LAYERS)
        .map(|layer| (0..WIDTH).map(|at| hash((layer * WIDTH + at) as u64)).collect())
        .collect()
}

/// Stands for a layer's work: it passes the samples through, and gives the sum of their gradients.
fn compute(weights: &[u64], samples: &mut [u64]) -> Vec<u64> {
    let mut gradient = vec![0u64; weights.len()];
    for sample in samples {
        for (sum, weight) in gradient.iter_mut().zip(weights) {
            *sample = hash(*sample ^ weight);
            *sum = sum.wrapping_add(*sample);
        }
    }
    gradient
}

fn update(weights: &mut [u64], gradient: &[u64]) {
    weights
        .iter_mut()
        .zip(gradient)
        .for_each(|(weight, step)| *weight = weight.wrapping_sub(*step));
}

fn hash(value: u64) -> u64 {
    fastrand::Rng::with_seed(value).u64(..)
}
