//! Watching a group: who is alive, who is at fault, and who goes on.
//!
//! [`machine`] and all under it are pure: they have no I/O and no clock of their own. [`watch`]
//! drives them from the node's thread.

mod agreement;
mod detector;
mod findings;
mod gossip;
mod machine;
mod notes;
mod progress;
mod watch;

pub(crate) use agreement::Attempt;
pub(crate) use machine::Evidence;
pub(crate) use notes::Plan;
pub(crate) use progress::Mode;
pub(crate) use watch::{Family, Watch};

pub use machine::fuzz;

#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

/// Time since the machine was made.
type Time = std::time::Duration;
