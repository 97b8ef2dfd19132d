//! Heat spreading over a plate that the ranks share out by rows.
//!
//! Each step sends the edge rows to the neighbours and works on the inner rows while they travel.
//! Rank 0 checks the outcome against one process.
//!
//! ```sh
//! cargo build --release --example stencil
//! allhands run -n 4 -- target/release/examples/stencil
//! ```

use allhands::{Result, blocking::Group};
use std::ops::Range;

const ROWS: usize = 256;
const COLUMNS: usize = 512;
const STEPS: usize = 100;

/// Some rows of the plate, with one more above and below.
type Strip = Vec<Vec<f64>>;

fn main() -> anyhow::Result<()> {
    let mut group = Group::from_env()?;
    anyhow::ensure!(group.size() <= ROWS, "there are only {ROWS} rows to share out");
    let plate = together(&mut group)?;
    if group.rank() == 0 {
        anyhow::ensure!(plate == alone(), "the ranks differ from one process");
        println!("{} ranks agree with one process after {STEPS} steps", group.size());
    }
    Ok(())
}

/// Gives the whole plate on rank 0.
pub fn together(group: &mut Group) -> Result<Vec<f64>> {
    let (me, size, mailbox) = (group.rank(), group.size(), group.mailbox());
    let mut now = strip(ROWS * me / size..ROWS * (me + 1) / size);
    let (mut next, last) = (now.clone(), now.len() - 2);
    // Each neighbour, with the row that it gets and the row that it fills.
    let above = me.checked_sub(1).map(|rank| (rank, 1, 0));
    let neighbours = Vec::from_iter(above.into_iter().chain((me + 1 < size).then_some((
        me + 1,
        last,
        last + 1,
    ))));
    for _ in 0..STEPS {
        let mut halos = Vec::new();
        for &(rank, edge, halo) in &neighbours {
            let incoming = mailbox.start_recv_into(std::mem::take(&mut now[halo]), rank, 0)?;
            halos.push((halo, incoming, mailbox.start_send(now[edge].clone(), rank, 0)?));
        }
        relax(&now, &mut next, 2..last);
        for (halo, incoming, outgoing) in halos {
            now[halo] = incoming.wait()?.1;
            outgoing.wait()?;
        }
        relax(&now, &mut next, [1, last]);
        std::mem::swap(&mut now, &mut next);
    }
    Ok(group.gatherv(&now[1..=last].concat(), 0)?.iter().flatten().copied().collect())
}

/// The same in one process.
pub fn alone() -> Vec<f64> {
    let (mut now, mut next) = (strip(0..ROWS), strip(0..ROWS));
    for _ in 0..STEPS {
        relax(&now, &mut next, 1..=ROWS);
        std::mem::swap(&mut now, &mut next);
    }
    now[1..=ROWS].concat()
}

fn strip(rows: Range<usize>) -> Strip {
    let heat = |row: usize, column: usize| ((row * 31 + column * 17) % 101) as f64;
    (rows.start..rows.end + 2)
        .map(|row| (0..COLUMNS).map(|column| heat(row, column)).collect())
        .collect()
}

fn relax(now: &Strip, next: &mut Strip, rows: impl IntoIterator<Item = usize>) {
    for row in rows {
        for column in 1..COLUMNS - 1 {
            let across = now[row][column - 1] + now[row][column + 1];
            next[row][column] = (across + now[row - 1][column] + now[row + 1][column]) / 4.0;
        }
    }
}
