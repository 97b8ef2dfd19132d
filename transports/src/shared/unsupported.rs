//! Where there is no sealed memory to pass, every rank uses TCP.

use super::Segment;
use std::io::{ErrorKind::Unsupported, Result};

/// Names an offer, and proves the right to take it.
pub type Ticket = [u8; 32];

/// An offer cannot be made on this system.
#[derive(Debug)]
pub enum Offer {}

impl Offer {
    /// Always fails.
    pub fn new(_: Ticket, _: usize) -> Result<Self> {
        Err(Unsupported.into())
    }

    /// Cannot be called.
    pub fn segment(&self) -> Result<Segment> {
        match *self {}
    }

    /// Cannot be called.
    pub async fn serve(&self) {}
}

/// Always fails.
pub async fn fetch(_: Ticket, _: usize, _: usize) -> Result<Segment> {
    Err(Unsupported.into())
}
