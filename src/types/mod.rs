//! What every layer speaks of: errors, element types, operations, signatures and settings.

mod bytes;
mod compression;
mod data;
mod element;
pub(crate) mod error;
pub(crate) mod job_name;
mod label;
mod op;
mod parts;
mod plan;
pub(crate) mod settings;
pub(crate) mod signature;
mod tuning;

pub(crate) use bytes::{Bytes, Source, Target};
pub use compression::Compression;
pub(crate) use compression::Format;
pub use data::Data;
pub(crate) use data::{NoMemory, Received, Staging, TypeTag, zeroed};
pub use element::Element;
pub use element::Scalar;
pub(crate) use label::Label;
pub use op::Op;
pub use parts::Parts;
pub(crate) use plan::{Plan, Scheme, mix};
pub use tuning::{Algorithm, Tuning};
