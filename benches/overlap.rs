//! What started calls, messages and new groups cost: `cargo bench --bench overlap`.

use allhands::{
    Op, Result, Transport,
    blocking::Group,
    testing::{Rank, Ranks},
};
use std::{
    thread,
    time::{Duration, Instant},
};

const WORK: Duration = Duration::from_millis(100);

fn main() {
    let on_both = |body: fn(&mut Group, &Rank) -> Result<()>| {
        move |rank: Rank| {
            for transport in [Transport::Auto, Transport::Tcp] {
                let builder = rank.builder().transport(transport).blocking();
                let mut group = builder.connect(rank.store()).unwrap();
                if rank.rank() == 0 {
                    println!("{} ranks, {transport:?}", rank.size());
                }
                body(&mut group, &rank).unwrap();
            }
        }
    };
    for (size, body) in [(2, on_both(pair)), (8, on_both(duplicates))] {
        Ranks::new(size).deadline(Duration::from_secs(600)).supervise(body, |launcher| {
            let mut others = Vec::from_iter((1..size).map(|rank| launcher.start(rank)));
            body(launcher.rank(0));
            others.iter_mut().for_each(|other| assert!(other.wait().success()));
        });
    }
}

/// Prints the median time of `step`, over 15 runs of `repeats` each, and returns it in microseconds.
fn time(
    group: &mut Group,
    what: &str,
    repeats: u32,
    mut step: impl FnMut(&mut Group) -> Result<()>,
) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..16 {
        group.barrier()?;
        let began = Instant::now();
        (0..repeats).try_for_each(|_| step(group))?;
        times.push(
            group.allreduce_one(began.elapsed().as_secs_f64(), Op::Max)? * 1e6 / f64::from(repeats),
        );
    }
    times[1..].sort_by(f64::total_cmp);
    if group.rank() == 0 {
        println!("  {what:<56} {:>10.2} µs", times[8]);
    }
    Ok(times[8])
}

fn pair(group: &mut Group, rank: &Rank) -> Result<()> {
    let (peer, mailbox) = (1 - rank.rank(), group.mailbox());
    let (mut halo, mut room) = (vec![1u8; 8 << 20], vec![1u8; 8 << 20]);
    time(group, "8 MiB halo round 100 ms of sleep, plain", 1, |group| {
        group.send(&halo, peer, 0)?;
        thread::sleep(WORK);
        group.recv_into(&mut room, peer, 0)
    })?;
    time(group, "the same, started", 1, |_| {
        let incoming = mailbox.start_recv_into(std::mem::take(&mut room), peer, 0)?;
        let outgoing = mailbox.start_send(std::mem::take(&mut halo), peer, 0)?;
        thread::sleep(WORK);
        (room, halo) = (incoming.wait()?.1, outgoing.wait()?);
        Ok(())
    })?;
    let long = vec![1u8; 48 << 20];
    time(group, "send_recv of 48 MiB", 1, |group| group.send_recv(&long, peer, peer, 0).map(drop))?;
    time(group, "allgather of 48 MiB", 1, |group| group.allgather(&long).map(drop))?;
    for (bytes, repeats) in [(8, 2000), (64 << 10, 200), (8 << 20, 2)] {
        time(group, &format!("there and back, {bytes} B"), repeats, |group| {
            if peer == 1 {
                group.send(&halo[..bytes], peer, 0)?;
            }
            group.recv_into(&mut room[..bytes], peer, 0)?;
            if peer == 0 { group.send(&halo[..bytes], peer, 0) } else { Ok(()) }
        })?;
    }
    time(group, "allreduce of 8 B", 2000, |group| group.allreduce_one(1u64, Op::Sum).map(drop))?;
    let start = |group: &mut Group| group.start(|group| group.allreduce_one(1u64, Op::Sum));
    time(group, "started, then waited for", 2000, |group| start(group)?.wait().map(drop))?;
    time(group, "started, then awaited", 2000, |group| {
        pollster::block_on(start(group)?).map(drop)
    })?;
    Ok(())
}

fn duplicates(group: &mut Group, _: &Rank) -> Result<()> {
    let mut copies = Vec::new();
    time(group, "allgather of 16 B", 100, |group| group.allgather_one([0u64; 2]).map(drop))?;
    time(group, "duplicate", 100, |group| {
        copies.truncate(copies.len() % 100);
        copies.push(group.duplicate()?);
        Ok(())
    })?;
    Ok(())
}
