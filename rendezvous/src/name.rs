//! Turns any key into one name that is safe as a file, an object or a URL's path segment.

use sha2::{Digest, Sha256};

/// Well under the 255 bytes that file systems allow.
const LONGEST: usize = 200;
const KEPT_BEFORE_HASH: usize = 100;

/// Different keys get different names, even where case is ignored.
///
/// Names consist of `a-z`, `0-9`, `-`, `_` and inner dots. `_` and two hex digits stand for a
/// byte: percent signs would not do, since some servers decode them and some do not.
pub(crate) fn encode(key: &str) -> String {
    let mut name = String::with_capacity(key.len());
    for (index, byte) in key.bytes().enumerate() {
        match byte {
            b'a'..=b'z' | b'0'..=b'9' | b'-' => name.push(byte.into()),
            b'/' if index > 0 && index + 1 < key.len() => name.push('.'),
            _ => name.push_str(&format!("_{byte:02x}")),
        }
    }
    if name.is_empty() || name.len() > LONGEST {
        name.truncate(KEPT_BEFORE_HASH);
        name.push_str("__");
        name.push_str(&hex::encode(Sha256::digest(key)));
    }
    name
}

/// A fresh name to write under before renaming. The leading dot keeps it apart from all keys.
pub(crate) fn temporary() -> String {
    // Not `fastrand`, whose seed the application may have fixed to the same value on every rank.
    let random =
        std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), std::process::id());
    format!(".allhands-{random:016x}.tmp")
}
