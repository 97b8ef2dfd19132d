//! What every layer speaks of: errors, element types, operations, signatures and settings.

mod data;
mod element;
pub(crate) mod error;
mod op;
mod parts;
pub(crate) mod settings;
pub(crate) mod signature;
mod tuning;

pub use data::Data;
pub(crate) use data::{Received, Staging, TypeTag};
pub use element::Element;
pub(crate) use element::Scalar;
pub use op::Op;
pub use parts::Parts;
pub use tuning::{Algorithm, Tuning};
