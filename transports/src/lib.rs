//! The byte movers under [allhands](https://docs.rs/allhands): TCP, TLS, shared memory, and waiting.
//!
//! This crate is a part of `allhands` and promises nothing to other users. The unsafe system
//! calls and all mapped memory of that library live here, behind safe types.

mod backoff;
mod connection;
mod copy;
pub mod fork;
pub mod host;
mod link;
mod parker;
pub mod shared;
pub mod tcp;
#[cfg_attr(not(feature = "tls"), path = "tls/absent.rs")]
pub mod tls;
mod waker;

pub use backoff::Backoff;
pub use connection::{Connection, ReadHalf, WriteHalf};
pub use copy::{copy, stream};
pub use link::Link;
pub use parker::{Interest, Parker, Readiness};
pub use waker::Waker;
