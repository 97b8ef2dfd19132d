//! Faults in real processes, on both transports: who is named, and for what.

mod cancelling;
mod dying;
mod mismatches;
mod sandbox;
