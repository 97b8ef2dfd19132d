//! Every backend against the conformance suite, against faults, and against bad input.

#[cfg(any(feature = "s3", feature = "gcs", feature = "azure"))]
mod cloud;
mod file;
#[cfg(feature = "http")]
mod http;
#[cfg(all(feature = "https", target_os = "linux"))]
mod https;
mod memory;
mod parsers;
mod retrying;
#[cfg(feature = "http")]
mod server;
#[cfg(feature = "full")]
mod servers;
#[allow(dead_code, reason = "what is used depends on the features")]
mod support;
mod torch;
mod urls;
#[cfg(feature = "webhdfs")]
mod webhdfs;

use std::fmt::Debug;

use allhands_rendezvous::{StoreError, StoreErrorKind};

/// Asserts that `outcome` failed as `kind`, with each of `words` in its text, and returns the text.
#[track_caller]
fn fails<T: Debug>(outcome: Result<T, StoreError>, kind: StoreErrorKind, words: &[&str]) -> String {
    let error = outcome.unwrap_err();
    let text = error.to_string();
    assert_eq!(error.kind(), kind, "{text}");
    assert!(words.iter().all(|word| text.contains(word)), "expected {words:?} in: {text}");
    text
}
