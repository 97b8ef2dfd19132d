//! The algorithms. They move bytes through [`Steps`](crate::progress::Steps), and know no transport,
//! element type or API. Costs are given for n ranks and b bytes.

mod allgather;
mod allreduce;
mod broadcast;
mod exchange;
mod reduce;
mod shapes;

pub(crate) use allgather::allgather;
pub(crate) use allreduce::{allreduce, allreduce_many, barrier, quick_allreduce, quick_fold};
pub(crate) use broadcast::broadcast;
pub(crate) use exchange::{alltoall, gather, scatter};
pub(crate) use reduce::{reduce, reduce_scatter};
pub(crate) use shapes::Spans;

pub(crate) use crate::reduce::Reduction;
use crate::topology::select;
