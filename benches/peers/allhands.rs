//! The driver for allhands: the method of `sweep.h`, through the public API alone.
//!
//! `VARIANT` may be `async` (that API in place of the blocking one), `bf16` (in place of f32),
//! `int8` (which allows for compression), or `tensors`
//! (an allreduce of 200 slices in place of one).

use allhands::Op::{Max, Sum};
use allhands::bf16;
use std::{env, time::Instant};

type Outcome = Result<(), Box<dyn std::error::Error>>;

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Allreduce,
    AllreduceMany,
    Reduce,
    ReduceScatter,
    Broadcast,
    Allgather,
    Gather,
    Scatter,
    Alltoall,
    Barrier,
    PingPong,
}
use Call::*;

impl Call {
    fn named(name: &str, variant: &str) -> Option<Self> {
        Some(match name {
            "allreduce" if variant == "tensors" => AllreduceMany,
            "allreduce" => Allreduce,
            "reduce" => Reduce,
            "reduce_scatter" => ReduceScatter,
            "broadcast" => Broadcast,
            "allgather" => Allgather,
            "gather" => Gather,
            "scatter" => Scatter,
            "alltoall" => Alltoall,
            "barrier" => Barrier,
            "pingpong" => PingPong,
            _ => return None,
        })
    }

    /// How many shares the input and the output hold. A call that works in place has no output.
    fn shares(self, rank: usize, size: usize) -> (usize, usize) {
        match self {
            Allreduce | AllreduceMany | Reduce | Broadcast | Barrier => (1, 0),
            Gather if rank != 0 => (1, 0),
            Allgather | Gather => (1, size),
            Scatter | ReduceScatter => (size, 1),
            Alltoall => (size, size),
            PingPong => (1, 1),
        }
    }

    /// What one call leaves in the given share of its result.
    fn expected(self, rank: usize, size: usize, share: usize) -> usize {
        match self {
            Reduce | Gather if rank != 0 => rank + 1,
            PingPong if rank != 0 && rank != size - 1 => 0,
            Allreduce | AllreduceMany | Reduce | ReduceScatter => size * (size + 1) / 2,
            Allgather | Gather | Alltoall => share + 1,
            Broadcast | Scatter | PingPong | Barrier => 1,
        }
    }
}

/// Cuts a buffer into 200 slices whose sizes span four orders of magnitude, like a model's layers.
fn tensors<T>(mut buffer: &mut [T]) -> Vec<&mut [T]> {
    let weights = (0..200).map(|i| 1_usize << (i * 5 % 14));
    let mut weight_left: usize = weights.clone().sum();
    let cut = |weight| {
        let length = buffer.len() * weight / weight_left;
        weight_left -= weight;
        buffer.split_off_mut(..length)
    };
    weights.filter_map(cut).collect()
}

/// One body for both APIs: `$wait` is `.await` or nothing.
macro_rules! sweep {
    ($Group:ty, $from_f32:expr, $variant:expr, $($wait:tt)*) => {{
        let args: Vec<String> = env::args().collect();
        let call = Call::named(&args[1], $variant).ok_or("unknown operation")?;
        let mut group = <$Group>::from_env() $($wait)* ?;
        let (rank, size, last) = (group.rank(), group.size(), group.size() - 1);
        let element = |value: usize| $from_f32(value as f32);
        for bytes in &args[2..] {
            let n = bytes.parse::<usize>()? / size_of_val(&element(0));
            let (inputs, outputs) = call.shares(rank, size);
            let mut data = vec![element(rank + 1); n * inputs];
            let mut out = vec![element(0); n * outputs];
            let (mut calls, mut times) = (1, Vec::new());
            // Batch 0 checks the result, batch 1 sizes the rest to about 20 ms, nine more count.
            for batch in 0..11 {
                group.barrier() $($wait)* ?;
                let start = Instant::now();
                if call == AllreduceMany {
                    let mut tensors = tensors(&mut data);
                    for _ in 0..calls {
                        group.allreduce_many(&mut tensors, Sum) $($wait)* ?;
                    }
                }
                for _ in 0..calls {
                    match call {
                        Allreduce => group.allreduce(&mut data, Sum) $($wait)* ?,
                        Reduce => group.reduce(&mut data, Sum, 0) $($wait)* ?,
                        ReduceScatter => group.reduce_scatter(&data, &mut out, Sum) $($wait)* ?,
                        Broadcast => group.broadcast(&mut data, 0) $($wait)* ?,
                        Allgather => group.allgather_into(&data, &mut out) $($wait)* ?,
                        Gather => group.gather_into(&data, &mut out, 0) $($wait)* ?,
                        Scatter => group.scatter(&data, &mut out, 0) $($wait)* ?,
                        Alltoall => group.alltoall(&data, &mut out) $($wait)* ?,
                        Barrier => group.barrier() $($wait)* ?,
                        PingPong if rank == 0 => {
                            group.send(&data, last, 0) $($wait)* ?;
                            group.recv_into(&mut out, last, 0) $($wait)* ?;
                        }
                        PingPong if rank == last => {
                            group.recv_into(&mut out, 0, 0) $($wait)* ?;
                            group.send(&out, 0, 0) $($wait)* ?;
                        }
                        PingPong | AllreduceMany => {}
                    }
                }
                let mine = start.elapsed().as_secs_f64() * 1e6 / calls as f64;
                let slowest = group.allreduce_one(mine, Max) $($wait)* ?;
                match batch {
                    0 => {
                        let result = if out.is_empty() { &data } else { &out };
                        let expected = |i: usize| element(call.expected(rank, size, i / n));
                        let slack = if $variant == "int8" { 0.02 } else { 0.0 };
                        let is_near = |x, y| (f32::from(x) - f32::from(y)).abs() <= slack * f32::from(y);
                        if !result.iter().enumerate().all(|(i, &x)| is_near(x, expected(i))) {
                            return Err(format!("wrong result at {bytes} bytes").into());
                        }
                        data.fill(element(0));
                        calls = 3;
                    }
                    1 => calls = ((20_000.0 / slowest) as usize).clamp(1, 20_000),
                    _ => times.push(slowest),
                }
            }
            times.sort_by(f64::total_cmp);
            if rank == 0 {
                let ways = if call == PingPong { 2.0 } else { 1.0 };
                println!("{} {bytes} {:.3}", args[1], times[4] / ways);
            }
        }
        Ok(group.barrier() $($wait)* ?)
    }};
}

#[tokio::main(flavor = "current_thread")]
async fn sweep_async() -> Outcome {
    sweep!(allhands::Group, f32::from, "async", .await)
}

fn main() -> Outcome {
    match env::var("VARIANT").unwrap_or_default().as_str() {
        "async" => sweep_async(),
        "bf16" => sweep!(allhands::blocking::Group, bf16::from_f32, "bf16",),
        variant => sweep!(allhands::blocking::Group, f32::from, variant,),
    }
}
