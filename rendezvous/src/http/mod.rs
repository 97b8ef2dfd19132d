//! The HTTP store: `PUT`, `GET` and `DELETE` on `/<scope>/<key>`, with raw bodies.
//!
//! This is the protocol of Horovod's and Paddle's rendezvous servers, with two headers that they
//! ignore: `Prefer: wait=N` (RFC 7240) asks for a long poll, and `Authorization` carries a token.

pub(crate) mod client;
pub(crate) mod server;
pub(crate) mod service;
pub(crate) mod store;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// The source of the token. The token travels in the clear, and must not give away the secret.
fn token(secret: &str) -> Hmac<Sha256> {
    let mac = Hmac::new_from_slice(secret.as_bytes()).expect("HMAC takes keys of any length");
    Mac::chain_update(mac, b"allhands store token")
}
