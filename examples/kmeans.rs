//! Lloyd's k-means, with the rows of a CSV file shared out among the ranks.
//!
//! ```sh
//! cargo build --release --example kmeans
//! allhands run -n 4 -- target/release/examples/kmeans points.csv 10
//! ```

#[path = "table/mod.rs"]
mod table;

use allhands::{Op::Sum, blocking::Group};
use anyhow::{Context, Result, bail, ensure};
use clap::Parser;
use std::{fs, num::NonZeroUsize, path::PathBuf, process::ExitCode};

/// Clusters the rows of a CSV file, starting from the first K, until no row moves.
#[derive(Parser)]
struct Options {
    /// A row for each point and a number in each cell. A title and a header are passed over
    file: PathBuf,
    /// How many clusters to make
    k: NonZeroUsize,
    /// Pass over this many lines first, for a title or header that has numbers in it
    #[arg(long, value_name = "LINES")]
    skip: Option<usize>,
}

fn main() -> ExitCode {
    let Err(error) = run(Options::parse()) else { return ExitCode::SUCCESS };
    eprintln!("kmeans: {error:#}");
    ExitCode::FAILURE
}

fn run(Options { file, k, skip }: Options) -> Result<()> {
    let rows = fs::read(&file).map_err(Into::into).and_then(|file| read_rows(&file, skip));
    let rows = rows.with_context(|| format!("cannot read {}", file.display()))?;

    let mut group = Group::from_env()?;
    let (sizes, inertia) = cluster(&mut group, &rows, k.get())?;
    if group.rank() == 0 {
        println!("sizes {}", sizes.iter().map(u64::to_string).collect::<Vec<_>>().join(" "));
        println!("inertia {inertia:.6}");
    }
    Ok(())
}

/// The points in a CSV file.
pub fn read_rows(file: &[u8], skip: Option<usize>) -> Result<Vec<Vec<f64>>> {
    Ok(table::read(file, skip, false)?.into_iter().map(|row| row.values).collect())
}

/// Returns the clusters' sizes, and the sum of the rows' squared distances to their centres.
pub fn cluster(group: &mut Group, rows: &[Vec<f64>], k: usize) -> Result<(Vec<u64>, f64)> {
    ensure!(k <= rows.len(), "cannot make {k} clusters of {} rows", rows.len());
    let mine: Vec<_> = rows.iter().skip(group.rank()).step_by(group.size()).collect();
    let mut centres = rows[..k].to_vec();
    let mut labels = vec![usize::MAX; mine.len()];
    let width = rows[0].len();

    // Exact arithmetic always settles, but rounding can send a row back and forth for ever.
    for _ in 0..10_000 {
        let (mut sums, mut sizes) = (vec![0.0; k * width], vec![0u64; k]);
        let (mut moved, mut inertia) = (0u64, 0.0);
        for (row, label) in mine.iter().zip(&mut labels) {
            let (nearest, distance) = nearest(row, &centres);
            moved += u64::from(std::mem::replace(label, nearest) != nearest);
            inertia += distance;
            sizes[nearest] += 1;
            sums[nearest * width..].iter_mut().zip(*row).for_each(|(sum, value)| *sum += value);
        }

        group.allreduce(&mut sizes, Sum)?;
        if group.allreduce_one(moved, Sum)? == 0 {
            let inertia: f64 = group.allreduce_one(inertia, Sum)?;
            ensure!(inertia.is_finite(), "the values are too large to square: scale them down");
            return Ok((sizes, inertia));
        }
        group.allreduce(&mut sums, Sum)?;
        for ((centre, sums), &size) in centres.iter_mut().zip(sums.chunks(width)).zip(&sizes) {
            if size > 0 {
                *centre = sums.iter().map(|sum| sum / size as f64).collect();
            }
        }
    }
    bail!("rows were still moving after 10,000 rounds")
}

/// The first of the nearest centres, and the squared distance to it.
fn nearest(row: &[f64], centres: &[Vec<f64>]) -> (usize, f64) {
    let distance = |centre: &Vec<f64>| row.iter().zip(centre).map(|(a, b)| (a - b) * (a - b)).sum();
    let distances = centres.iter().map(distance).enumerate();
    distances.min_by(|(_, a), (_, b)| f64::total_cmp(a, b)).expect("k is not zero")
}
