//! The byte movers under [allhands](https://docs.rs/allhands): TCP, shared memory, and waiting.
//!
//! This crate is a part of `allhands` and promises nothing to other users. The unsafe system
//! calls and all mapped memory of that library live here, behind safe types.

mod backoff;
mod copy;
pub mod fork;
pub mod host;
mod link;
mod parker;
pub mod shared;
pub mod tcp;
mod waker;

pub use backoff::Backoff;
pub use copy::{copy, stream};
pub use link::Link;
pub use parker::{Interest, Parker, Readiness};
pub use waker::Waker;
