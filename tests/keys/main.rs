//! What keeps other users out of a job that has no settings, on hosts made of network namespaces.
//!
//! These tests act as two users, and so need root. `.ci/test-namespaces` runs them, and
//! `.ci/services/test-stores` runs the one that needs a bucket.
#![cfg(target_os = "linux")]

#[cfg(feature = "s3")]
mod bucket;
mod capture;
mod cluster;
mod groups;
mod programs;
mod sealed;
mod servers;
#[path = "../support/mod.rs"]
mod support;
