//! The algorithms. They move bytes through [`Steps`](crate::engine::Steps), and know no transport,
//! element type or API. Costs are given for n ranks and b bytes.

mod allgather;
mod allreduce;
mod broadcast;
mod exchange;
mod reduce;
pub(crate) mod select;
mod shapes;

pub(crate) use allgather::allgather;
pub(crate) use allreduce::{allreduce, allreduce_many, barrier, quick_allreduce, quick_fold};
pub(crate) use broadcast::broadcast;
pub(crate) use exchange::{alltoall, gather, scatter};
pub(crate) use reduce::{reduce, reduce_scatter};
pub(crate) use shapes::Spans;

use crate::{
    Op,
    reduce::{Kernel, Scalar},
};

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
    fn allows_partials(&self) -> bool {
        !self.ordered && self.half.is_none()
    }
}
