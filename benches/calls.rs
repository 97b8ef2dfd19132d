//! What the convenient calls cost beside the plain ones, between two processes:
//! `cargo bench --bench calls`.

use allhands::{
    Op, Result,
    blocking::Group,
    bytemuck::{Pod, Zeroable},
    testing::{Rank, Ranks},
};
use std::time::{Duration, Instant};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Moments {
    sum: f64,
    squares: f64,
}

fn main() {
    Ranks::new(2).deadline(Duration::from_secs(600)).supervise(
        |rank| compare(rank).unwrap(),
        |launcher| {
            let _follower = launcher.start(1);
            compare(launcher.rank(0)).unwrap();
        },
    );
}

fn compare(rank: Rank) -> Result<()> {
    let group = &mut rank.connect_blocking()?;
    let show = |what: String, time: f64, plain: f64| {
        if rank.rank() == 0 {
            println!("{what:<60} {:>10.1} µs {:>6.2}x", time * 1e6, time / plain);
        }
    };

    for length in [64, 4 << 10, 64 << 10, 1 << 20] {
        let (mut arrays, mut structs) = (vec![[0.5; 2]; length], vec![Moments::zeroed(); length]);
        let add =
            |a: Moments, b: Moments| Moments { sum: a.sum + b.sum, squares: a.squares + b.squares };
        let plain = median(group, 101, |group| group.allreduce(&mut arrays, Op::Sum))?;
        let custom = median(group, 101, |group| group.allreduce_with(&mut structs, add))?;
        show(format!("allreduce_with of {length} structs, beside [f64; 2]"), custom, plain);
    }

    let (mut bytes, text) = (vec![7_u8; 32 << 20], "7".repeat(32 << 20));
    let plain = median(group, 9, |group| group.broadcast(&mut bytes, 0))?;
    let time = median(group, 9, |group| group.broadcast_value(Some(&bytes), 0).map(drop))?;
    show("broadcast_value of a 32 MiB Vec<u8>, beside broadcast".into(), time, plain);
    let time = median(group, 9, |group| group.broadcast_value(Some(&text), 0).map(drop))?;
    show("broadcast_value of a 32 MiB String".into(), time, plain);
    let time = median(group, 9, |group| {
        let length = group.broadcast_value(Some(&bytes.len()), 0)?;
        bytes.resize(length, 0);
        group.broadcast(&mut bytes, 0)
    })?;
    show("broadcast_value of the length, then broadcast".into(), time, plain);
    Ok(())
}

/// The seconds until both ranks have finished a call.
fn median(
    group: &mut Group,
    rounds: usize,
    mut call: impl FnMut(&mut Group) -> Result<()>,
) -> Result<f64> {
    let mut times = vec![0.0; rounds];
    for time in &mut times {
        group.barrier()?;
        let began = Instant::now();
        call(group)?;
        *time = began.elapsed().as_secs_f64();
    }
    group.allreduce(&mut times, Op::Max)?;
    times.sort_by(f64::total_cmp);
    Ok(times[rounds / 2])
}
