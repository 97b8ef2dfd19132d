//! The loops that combine elements.

mod kernels;

pub(crate) use crate::types::{Data, Op, Received, Scalar, Staging, TypeTag};
pub(crate) use kernels::{Custom, kernel, narrow, widen};

/// Gives the operand at each position. `None` stands for the output's own contents.
pub(crate) type Operands<'a, 'b> = &'a dyn Fn(usize) -> Option<&'b [u8]>;

/// Sets each of two ranks' operands to their result.
pub(crate) type Mutual = fn(&mut [u8], &mut [u8]);

/// A reduction over one element type, applied to bytes so that algorithms need not be generic.
pub(crate) trait Kernel: Sync {
    /// The bytes in one element.
    fn width(&self) -> usize;

    /// Sets `output` to the operands at `0..count`, combined from first to last. Each is as long
    /// as `output`, and aligned for the element type.
    ///
    /// A mean divides by `ranks`, so a partial result passes 1. Other operations ignore it.
    fn fold(&self, output: &mut [u8], count: usize, operands: Operands<'_, '_>, ranks: usize);

    /// One pass that does the work of a fold of two ranks and a copy, if there is such a loop.
    fn mutual(&self) -> Option<Mutual> {
        None
    }
}

/// A reduction, and what it asks of an algorithm.
#[derive(Clone, Copy)]
pub(crate) struct Reduction<'a> {
    pub kernel: &'a dyn Kernel,
    /// All operands must meet in one fold, in rank order.
    pub ordered: bool,
    /// Partial results must travel as f32, or not at all.
    pub half: Option<(Scalar, Op)>,
}

impl Reduction<'_> {
    /// Whether ranks may pass on partial results in the element's own type.
    #[inline]
    pub fn allows_partials(&self) -> bool {
        !self.ordered && self.half.is_none()
    }
}

#[cfg(test)]
mod tests;
