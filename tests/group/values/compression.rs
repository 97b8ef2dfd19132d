//! Compressed sums, against the error that they are allowed.

use crate::harness::{Member, Placement, assert_says, assert_verdict};
use crate::support::meet;
use allhands::{
    Compression, ErrorKind, Op, bf16,
    internal::{Algorithm, Tuning},
    testing::Ranks,
};

/// Parts of this length end in the middle of a group of 128.
const PART: usize = 9_001;
const HOSTS: [Placement; 3] = [
    Placement::Hosts(&[0, 1]),
    Placement::Hosts(&[0, 1, 2, 0, 1, 0]),
    Placement::Hosts(&[0, 1, 2, 3, 4]),
];

/// Magnitudes differ a thousandfold between groups, which one scale could not serve.
fn values(rank: usize, length: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(rank as u64);
    (0..length).map(|index| (random.f32() - 0.3) * [1.0, 1e3, 1e-3][index / 1024 % 3]).collect()
}

/// Checks `got` against the ranks' `inputs`, given how many roundings it may have been through.
#[track_caller]
fn assert_within_bound(compression: Compression, roundings: f64, got: &[f32], inputs: &[&[f32]]) {
    let mut differs = false;
    for (index, &got) in got.iter().enumerate() {
        let (group, steps) = match compression {
            Compression::Int8 => {
                (index / 128 * 128..(index / 128 * 128 + 128).min(inputs[0].len()), 126.0)
            }
            _ => (index..index + 1, 255.0),
        };
        let greatest =
            |input: &&[f32]| input[group.clone()].iter().fold(0.0, |most, it| it.abs().max(most));
        let magnitude = f64::from(inputs.iter().map(greatest).sum::<f32>());
        let error =
            (f64::from(got) - inputs.iter().map(|it| f64::from(it[index])).sum::<f64>()).abs();
        assert!(
            error <= roundings * magnitude / steps,
            "{compression} is off by {error} at {index}"
        );
        differs |= error > magnitude * 1e-5;
    }
    assert!(differs, "nothing was compressed");
}

fn on_hosts<T: Send + 'static>(body: fn(&mut Member, Compression, f64) -> T, judge: fn(Vec<T>)) {
    // Among five hosts, the forced rotation takes two stages.
    let staged =
        Tuning { algorithm: Some(Algorithm::Rotation), block: Some(3000), ..Tuning::default() };
    for (placement, compression) in
        HOSTS.into_iter().flat_map(|it| [(it, Compression::Int8), (it, Compression::Bf16)])
    {
        for (tuning, roundings) in [(Tuning::default(), 2.0), (staged, 3.0)] {
            let run = || {
                Ranks::new(placement.size()).threads(move |rank| {
                    let builder = placement.builder(&rank, tuning).compression(compression);
                    body(&mut Member::built(builder, &rank), compression, roundings)
                })
            };
            judge(run().into_iter().chain(run()).collect());
        }
    }
}

#[test]
fn a_compressed_sum_is_within_its_bound_and_the_same_on_every_rank_and_on_a_rerun() {
    let body = |group: &mut Member, compression, roundings| {
        let (rank, size) = group.place();
        let all = Vec::from_iter((0..size).map(|rank| values(rank, PART * size)));
        let inputs = Vec::from_iter(all.iter().map(Vec::as_slice));
        let mut sums = all[rank].clone();
        call!(group.allreduce(&mut sums, Op::Sum)).unwrap();
        assert_within_bound(compression, roundings, &sums, &inputs);

        let wide = Vec::from_iter(all[rank].iter().copied().map(f64::from));
        let mut means = vec![0.0; wide.len()];
        call!(group.allreduce_into(&wide, &mut means, Op::Mean)).unwrap();
        let totals = Vec::from_iter(means.iter().map(|mean| (mean * size as f64) as f32));
        assert_within_bound(compression, roundings, &totals, &inputs);

        let mut part = vec![0.0; PART];
        call!(group.reduce_scatter(&all[rank], &mut part, Op::Sum)).unwrap();
        let parts = Vec::from_iter(inputs.iter().map(|input| &input[rank * PART..][..PART]));
        assert_within_bound(compression, roundings - 1.0, &part, &parts);
        Vec::from_iter(sums.into_iter().chain(totals).map(f32::to_bits))
    };
    on_hosts(body, |results| assert!(results.iter().all(|bits| *bits == results[0])));
}

#[test]
fn nan_and_infinity_come_through_in_their_own_elements() {
    let body = |group: &mut Member, _, _| {
        let (rank, size) = group.place();
        let mut sums = vec![1.0; 40_000];
        match rank {
            0 => sums[..3].copy_from_slice(&[f32::NAN, f32::INFINITY, f32::INFINITY]),
            1 => sums[2..4].fill(f32::NEG_INFINITY),
            _ => {}
        }
        let mut halves = Vec::from_iter(sums.iter().copied().map(bf16::from_f32));
        call!(group.allreduce(&mut sums, Op::Sum)).unwrap();
        call!(group.allreduce(&mut halves, Op::Sum)).unwrap();
        for sums in [sums, halves.into_iter().map(f32::from).collect()] {
            assert!(sums[0].is_nan() && sums[2].is_nan());
            assert_eq!([sums[1], sums[3]], [f32::INFINITY, f32::NEG_INFINITY]);
            assert!(sums[4..].iter().all(|sum| (sum / size as f32 - 1.0).abs() < 0.03));
        }
    };
    on_hosts(body, drop);
}

#[test]
fn only_long_float_sums_between_hosts_are_compressed() {
    for (placement, reproducible, compresses) in [
        (HOSTS[0], false, true),
        (HOSTS[0], true, false),
        (Placement::Tcp(2), false, false),
        (Placement::Shared(2), false, false),
    ] {
        Ranks::new(2).threads(move |rank| {
            let builder = placement.builder(&rank, Tuning::default()).reproducible(reproducible);
            let mut group = Member::built(builder, &rank);
            let mut is_exact = |compression: Option<Compression>, length, op| {
                let (mut got, inputs) =
                    (values(rank.rank(), length), [0, 1].map(|it| values(it, length)));
                match compression {
                    Some(it) => call!(group.compress(it).allreduce(&mut got, op)).unwrap(),
                    None => call!(group.allreduce(&mut got, op)).unwrap(),
                }
                let combine = |(a, b): (&f32, &f32)| if op == Op::Sum { a + b } else { a.max(*b) };
                got.into_iter().eq(inputs[0].iter().zip(&inputs[1]).map(combine))
            };
            assert_eq!(is_exact(Some(Compression::Int8), 16_384, Op::Sum), !compresses);
            assert!(is_exact(None, 16_384, Op::Sum));
            assert!(is_exact(Some(Compression::Int8), 16_383, Op::Sum));
            assert!(is_exact(Some(Compression::Int8), 16_384, Op::Max));
        });
    }
}

#[test]
fn ranks_that_disagree_on_compression_fail() {
    Ranks::new(3).threads(|rank| {
        let compression = if rank.rank() == 1 { Compression::None } else { Compression::Int8 };
        let builder = Placement::Hosts(&[0, 1, 2]).builder(&rank, Tuning::default());
        let mut group = Member::built(builder.compression(compression), &rank);
        meet(&rank, "formed");
        let result = call!(group.allreduce(&mut vec![1_f32; 100_000], Op::Sum));
        assert_says(&assert_verdict(result, ErrorKind::Mismatch, &[1]), &["compressed to int8"]);
    });
}

#[test]
fn a_started_call_takes_its_compression_along() {
    Ranks::new(2).threads(|rank| {
        let mut group = Member::built(HOSTS[0].builder(&rank, Tuning::default()), &rank);
        let inputs = [0, 1].map(|rank| values(rank, 20_000));
        let mine = inputs[rank.rank()].clone();
        let pending = call!(group.compress(Compression::Int8).start_allreduce(mine, Op::Sum));
        let sums = pending.unwrap().wait().unwrap();
        assert_within_bound(Compression::Int8, 2.0, &sums, &[&inputs[0], &inputs[1]]);
    });
}
