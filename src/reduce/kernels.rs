//! The loops. Each is compiled for AVX-512, AVX2 and the baseline (which on ARM has NEON), and the
//! processor picks at run time.

use super::{Kernel, Op, Operands, Scalar};
use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use multiversion::multiversion;
use std::marker::PhantomData;

/// Elements in the accumulator that stays in the first-level cache while operands stream past.
const TILE: usize = 1024;

/// A type in memory, and the type in which it accumulates.
trait Stored: Pod + Sync {
    type Wide: Pod;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

/// A commutative operation.
trait Combine<W>: Sync + 'static {
    fn combine(a: W, b: W) -> W;

    /// The last step before a result is stored.
    #[inline(always)]
    fn finish(value: W, _ranks: usize) -> W {
        value
    }
}

struct Sum;
struct Product;
struct Mean;
struct Max;
struct Min;
struct And;
struct Or;
struct Xor;

macro_rules! combine {
    ($type:ty: $($op:ident |$a:ident, $b:ident| $body:expr),*) => {$(
        impl Combine<$type> for $op {
            #[inline(always)]
            fn combine($a: $type, $b: $type) -> $type { $body }
        }
    )*};
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Stored for $type {
            type Wide = Self;
            #[inline(always)]
            fn widen(self) -> Self { self }
            #[inline(always)]
            fn narrow(wide: Self) -> Self { wide }
        }
        combine!($type: Sum |a, b| a.wrapping_add(b), Product |a, b| a.wrapping_mul(b),
            Max |a, b| a.max(b), Min |a, b| a.min(b), And |a, b| a & b, Or |a, b| a | b, Xor |a, b| a ^ b);
    )*};
}

macro_rules! floats {
    ($($type:ident),*) => {$(
        impl Stored for $type {
            type Wide = Self;
            #[inline(always)]
            fn widen(self) -> Self { self }
            /// Which NaN an instruction gives depends on its operands' order and on the processor,
            /// and all ranks must get the same bits.
            #[inline(always)]
            fn narrow(wide: Self) -> Self { if wide.is_nan() { Self::NAN } else { wide } }
        }
        // Equal values differ at most in the sign of zero, which the bitwise step settles.
        combine!($type: Sum |a, b| a + b, Product |a, b| a * b,
            Max |a, b| if a == b { $type::from_bits(a.to_bits() & b.to_bits()) } else if (a > b) | a.is_nan() { a } else { b },
            Min |a, b| if a == b { $type::from_bits(a.to_bits() | b.to_bits()) } else if (a < b) | a.is_nan() { a } else { b });
        impl Combine<$type> for Mean {
            #[inline(always)]
            fn combine(a: $type, b: $type) -> $type { a + b }
            #[inline(always)]
            fn finish(sum: $type, ranks: usize) -> $type { sum / ranks as $type }
        }
    )*};
}

integers!(u8, u16, u32, u64, i8, i16, i32, i64);
floats!(f32, f64);

/// The conversions in `half` branch, which keeps a loop from being vectorised.
impl Stored for bf16 {
    type Wide = f32;

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn narrow(wide: f32) -> Self {
        let bits = f32::narrow(wide).to_bits();
        Self::from_bits(((bits + 0x7fff + (bits >> 16 & 1)) >> 16) as u16)
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw+avx512dq+avx512vl", "x86_64+avx2"))]
fn fold<T: Stored, C: Combine<T::Wide>>(
    output: &mut [T],
    count: usize,
    operands: Operands<'_, '_>,
    ranks: usize,
) {
    let operand = |position| operands(position).map(cast_slice::<u8, T>);
    if count == 2 {
        let pair = |a: T, b: T| T::narrow(C::finish(C::combine(a.widen(), b.widen()), ranks));
        match (operand(0), operand(1)) {
            (Some(a), Some(b)) => {
                output.iter_mut().zip(a).zip(b).for_each(|((to, &a), &b)| *to = pair(a, b))
            }
            (Some(b), None) | (None, Some(b)) => {
                output.iter_mut().zip(b).for_each(|(to, &b)| *to = pair(*to, b))
            }
            (None, None) => unreachable!("the output is one operand at most"),
        }
        return;
    }
    let mut tile = [const { std::mem::MaybeUninit::<T::Wide>::uninit() }; TILE];
    for (index, output) in output.chunks_mut(TILE).enumerate() {
        let (start, length) = (index * TILE, output.len());
        let part = |position| operand(position).map_or(&*output, |all| &all[start..start + length]);
        tile.iter_mut().zip(part(0)).for_each(|(to, from)| _ = to.write(from.widen()));
        // SAFETY: the line above wrote `length` elements. Zeroing the tile first would cost a short
        // reduction more than all the rest.
        #[allow(unsafe_code)]
        let totals = unsafe { tile[..length].assume_init_mut() };
        for position in 1..count {
            totals
                .iter_mut()
                .zip(part(position))
                .for_each(|(to, from)| *to = C::combine(*to, from.widen()));
        }
        output
            .iter_mut()
            .zip(totals)
            .for_each(|(to, total)| *to = T::narrow(C::finish(*total, ranks)));
    }
}

struct Plain<T, C>(PhantomData<(T, C)>);

impl<T: Stored, C: Combine<T::Wide>> Kernel for Plain<T, C> {
    fn width(&self) -> usize {
        size_of::<T>()
    }

    fn fold(&self, output: &mut [u8], count: usize, operands: Operands<'_, '_>, ranks: usize) {
        fold::<T, C>(cast_slice_mut(output), count, operands, ranks);
    }
}

/// f16 has conversion instructions, which `half` applies to whole slices.
struct ThroughF32<C>(PhantomData<C>);

impl<C: Combine<f32>> Kernel for ThroughF32<C> {
    fn width(&self) -> usize {
        size_of::<f16>()
    }

    fn fold(&self, output: &mut [u8], count: usize, operands: Operands<'_, '_>, ranks: usize) {
        let [mut totals, mut next] = [[0.0; TILE / 2]; 2];
        for (index, output) in output.chunks_mut(TILE).enumerate() {
            let (start, length) = (index * TILE, output.len());
            let (totals, next) = (&mut totals[..length / 2], &mut next[..length / 2]);
            let part =
                |position| operands(position).map_or(&*output, |all| &all[start..start + length]);
            widen(Scalar::F16, part(0), totals);
            for position in 1..count {
                widen(Scalar::F16, part(position), next);
                let ranks = if position + 1 == count { ranks } else { 1 };
                fold::<f32, C>(totals, 2, &|which| (which == 1).then(|| cast_slice(next)), ranks);
            }
            narrow(Scalar::F16, totals, output);
        }
    }
}

/// Converts half floats to f32.
#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn widen(half: Scalar, from: &[u8], to: &mut [f32]) {
    match half {
        Scalar::F16 => cast_slice::<u8, f16>(from).convert_to_f32_slice(to),
        _ => to
            .iter_mut()
            .zip(cast_slice::<u8, bf16>(from))
            .for_each(|(to, from)| *to = from.widen()),
    }
}

/// Rounds f32 to half floats, to the nearest even.
#[multiversion(targets("x86_64+avx2"))]
pub(crate) fn narrow(half: Scalar, from: &[f32], to: &mut [u8]) {
    match half {
        Scalar::F16 => cast_slice_mut::<u8, f16>(to).convert_from_f32_slice(from),
        _ => {
            cast_slice_mut(to).iter_mut().zip(from).for_each(|(to, &from)| *to = bf16::narrow(from))
        }
    }
}

/// A user's function, which need not be commutative.
pub(crate) struct Custom<T, F>(pub F, pub PhantomData<fn(T)>);

impl<T: Pod, F: Fn(T, T) -> T + Sync> Kernel for Custom<T, F> {
    fn width(&self) -> usize {
        size_of::<T>().max(1)
    }

    fn fold(&self, output: &mut [u8], count: usize, operands: Operands<'_, '_>, _: usize) {
        for (index, output) in output.chunks_exact_mut(self.width()).enumerate() {
            let range = index * output.len()..(index + 1) * output.len();
            let value = |position| {
                pod_read_unaligned(operands(position).map_or(&*output, |all| &all[range.clone()]))
            };
            let total = (1..count).map(value).fold(value(0), &self.0);
            output.copy_from_slice(bytes_of(&total));
        }
    }
}

/// The kernel for a type and an operation, unless the pair makes no sense.
pub(crate) fn kernel(scalar: Scalar, op: Op) -> Option<&'static dyn Kernel> {
    macro_rules! pick {
        ($($op:ident $kernel:expr),*) => {
            match op { $(Op::$op => Some(&$kernel),)* _ => None }
        };
    }
    // Only the order of integers depends on their sign, and bitwise work not even on their width.
    macro_rules! integer {
        ($type:ty, $bits:ty) => {
            pick!(Sum plain!($bits, Sum), Product plain!($bits, Product), Max plain!($type, Max), Min plain!($type, Min),
                And plain!(u8, And), Or plain!(u8, Or), Xor plain!(u8, Xor))
        };
    }
    macro_rules! float {
        ($type:ty) => {
            pick!(Sum plain!($type, Sum), Product plain!($type, Product), Mean plain!($type, Mean),
                Max plain!($type, Max), Min plain!($type, Min))
        };
    }
    macro_rules! plain {
        ($type:ty, $op:ty) => {
            Plain::<$type, $op>(PhantomData)
        };
    }
    match scalar {
        Scalar::F32 => float!(f32),
        Scalar::F64 => float!(f64),
        Scalar::Bf16 => float!(bf16),
        Scalar::F16 => {
            pick!(Sum ThroughF32::<Sum>(PhantomData), Product ThroughF32::<Product>(PhantomData),
            Mean ThroughF32::<Mean>(PhantomData), Max ThroughF32::<Max>(PhantomData), Min ThroughF32::<Min>(PhantomData))
        }
        Scalar::U8 => integer!(u8, u8),
        Scalar::U16 => integer!(u16, u16),
        Scalar::U32 => integer!(u32, u32),
        Scalar::U64 => integer!(u64, u64),
        Scalar::I8 => integer!(i8, u8),
        Scalar::I16 => integer!(i16, u16),
        Scalar::I32 => integer!(i32, u32),
        Scalar::I64 => integer!(i64, u64),
        Scalar::Usize => kernel(if usize::BITS == 64 { Scalar::U64 } else { Scalar::U32 }, op),
        Scalar::Isize => kernel(if usize::BITS == 64 { Scalar::I64 } else { Scalar::I32 }, op),
        Scalar::Bool => {
            pick!(And plain!(u8, And), Min plain!(u8, And), Or plain!(u8, Or), Max plain!(u8, Or), Xor plain!(u8, Xor))
        }
    }
}
