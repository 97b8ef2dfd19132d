//! Which rank slows the job down, and by how much.
//!
//! Ranks leave a synchronising call almost together, so the one that spent least time inside came
//! last, and no clocks need to agree. Set `ALLHANDS_STRAGGLERS=1`, and ask the group for its
//! [`Report`].

mod journal;
mod recorder;
#[doc(hidden)]
pub mod recording;
mod report;
pub(crate) mod tally;

pub(crate) use recorder::Recorder;
pub use report::{ArrivalRow, Arrivals, DurationRow, Durations, Gaps, Report};
pub(crate) use tally::Tally;
