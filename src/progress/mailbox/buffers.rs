//! The memory that messages come from and go to.

use crate::{
    Data,
    types::{Staging, TypeTag},
};
use bytemuck::{Pod, Zeroable};
use std::{
    any::Any,
    ops::{Deref, DerefMut},
};

/// What goes in front of a message's bytes.
#[derive(Debug, Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Header {
    pub tag: u32,
    pub element: TypeTag,
    pub bytes: u64,
}

impl Header {
    #[inline]
    pub fn of<T: Data>(data: &[T], tag: u32) -> Self {
        Self { tag, element: TypeTag::of::<T>(), bytes: size_of_val(data) as u64 }
    }
}

/// The buffer of a started send.
pub(crate) trait Source: Any + Send {
    fn bytes(&self) -> &[u8];
}

impl<T: Data, B: Deref<Target = [T]> + Send + 'static> Source for B {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

/// Why a receive cannot take the message that it matched.
pub(crate) enum Refusal {
    /// What was sent, and what was asked for.
    Differs(String, String),
    NoMemory,
}

/// The buffer of a receive.
pub(crate) trait Sink: Send {
    /// Makes ready for a message.
    fn accept(&mut self, header: Header) -> Result<(), Refusal>;
    /// Exactly the room for that message.
    fn bytes(&mut self) -> &mut [u8];
}

/// That of a started receive.
pub(crate) trait OwnedSink: Sink + Any {}

impl<S: Sink + Any> OwnedSink for S {}

/// Where a message of `T` goes: into the user's `B`, or else into a vector made to measure.
pub(crate) struct Target<T, B> {
    buffer: Option<B>,
    /// Whether the message must fill the buffer.
    exact: bool,
    made: Vec<T>,
    count: usize,
    staging: Staging,
}

impl<T: Data, B: DerefMut<Target = [T]>> Target<T, B> {
    #[inline]
    pub fn new(buffer: Option<B>, exact: bool) -> Self {
        Self { buffer, exact, made: Vec::new(), count: 0, staging: Staging::default() }
    }

    /// Call once the message is complete.
    #[inline]
    pub fn finish(mut self) -> (Vec<T>, Option<B>) {
        self.staging
            .commit(&mut self.buffer.as_deref_mut().unwrap_or(&mut self.made)[..self.count]);
        (self.made, self.buffer)
    }

    #[cold]
    fn differs(&self, header: Header) -> Refusal {
        let (theirs, ours) = (header.element.name(), TypeTag::of::<T>());
        match &self.buffer {
            Some(buffer) if header.element == ours => {
                let (count, most) = (
                    header.bytes / size_of::<T>() as u64,
                    if self.exact { "" } else { "at most " },
                );
                Refusal::Differs(
                    format!("{count} of {theirs}"),
                    format!("{most}{} of {theirs}", buffer.len()),
                )
            }
            _ => Refusal::Differs(format!("{} bytes of {theirs}", header.bytes), ours.name()),
        }
    }
}

impl<T: Data, B: DerefMut<Target = [T]> + Send> Sink for Target<T, B> {
    #[inline]
    fn accept(&mut self, header: Header) -> Result<(), Refusal> {
        let size = size_of::<T>() as u64;
        self.count = usize::try_from(header.bytes / size).map_err(|_| Refusal::NoMemory)?;
        let fits =
            |buffer: &B| buffer.len() == self.count || (buffer.len() > self.count && !self.exact);
        if header.element != TypeTag::of::<T>()
            || !header.bytes.is_multiple_of(size)
            || !self.buffer.as_ref().is_none_or(fits)
        {
            return Err(self.differs(header));
        }
        if self.buffer.is_none() {
            self.made = zeroed(self.count).ok_or(Refusal::NoMemory)?;
        }
        let room = &self.buffer.as_deref().unwrap_or(&self.made)[..self.count];
        self.staging.reserve(room).map_err(|_| Refusal::NoMemory)
    }

    #[inline]
    fn bytes(&mut self) -> &mut [u8] {
        self.staging.bytes(&mut self.buffer.as_deref_mut().unwrap_or(&mut self.made)[..self.count])
    }
}

/// Fresh memory for a message. Most of the time that a long one takes would go to page faults.
pub(super) fn zeroed<T: Zeroable>(count: usize) -> Option<Vec<T>> {
    let mut room = crate::types::zeroed(count as u64).ok()?;
    allhands_transports::host::prefer_huge_pages(&mut room);
    Some(room)
}
