//! The reduction kernels, on buffers that fit the second-level cache.

use allhands::{Element, Op, bf16, f16, internal::fold};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use std::hint::black_box;

const BYTES: usize = 128 << 10;

fn kernel<T: Element + bytemuck::Pod>(criterion: &mut Criterion, name: &str) {
    let mut group = criterion.benchmark_group(name);
    group.throughput(Throughput::Bytes(BYTES as u64));
    let mut output = vec![T::zeroed(); BYTES / size_of::<T>()];
    let operand = output.clone();
    for op in [Op::Sum, Op::Max] {
        group.bench_function(op.to_string(), |bencher| {
            bencher.iter(|| fold(black_box(&mut output), &operand, op).unwrap())
        });
    }
}

fn kernels(criterion: &mut Criterion) {
    kernel::<f32>(criterion, "f32");
    kernel::<f64>(criterion, "f64");
    kernel::<bf16>(criterion, "bf16");
    kernel::<f16>(criterion, "f16");
    kernel::<u8>(criterion, "u8");
    kernel::<i64>(criterion, "i64");
}

criterion_group!(benches, kernels);
criterion_main!(benches);
