//! The types that can travel as their own bytes.

use super::Scalar;
use bytemuck::{CheckedBitPattern, NoUninit, Zeroable};

/// A type that calls can move: every [`Element`](super::Element), and any struct of yours that
/// derives [`bytemuck::Pod`].
pub trait Data: NoUninit + CheckedBitPattern + Zeroable + Send + Sync {}

impl<T: NoUninit + CheckedBitPattern + Zeroable + Send + Sync> Data for T {}

/// What a signature says about a type.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Default, bytemuck::Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct TypeTag(pub u32);

impl TypeTag {
    pub const NONE: Self = Self(0);

    /// A built-in type is its code. Another is a hash of its name, above its size.
    #[inline]
    pub fn of<T: 'static>() -> Self {
        Scalar::find::<T>()
            .map_or_else(|| Self::custom(std::any::type_name::<T>(), size_of::<T>()), Self::from)
    }

    fn custom(name: &str, size: usize) -> Self {
        // Two programs may keep the same type in different modules, so only its last word counts.
        let word = name.rsplit("::").next().unwrap_or(name);
        Self(1 << 31 | (crate::fingerprint([word]) as u32) << 16 | size.min(0xffff) as u32)
    }

    /// Its Rust name. That of a user's type does not travel.
    pub fn name(self) -> String {
        match Scalar::ALL.get((self.0 as usize).wrapping_sub(1)) {
            Some(scalar) => scalar.name().to_owned(),
            None => format!("a {}-byte type ({:04x})", self.0 & 0xffff, self.0 >> 16),
        }
    }
}

impl From<Scalar> for TypeTag {
    #[inline]
    fn from(scalar: Scalar) -> Self {
        Self(scalar as u32 + 1)
    }
}

/// A user's buffer, lent out as bytes. On drop it zeroes any element that is not a valid value,
/// which for a `Pod` type compiles to nothing.
pub(crate) struct Received<'a, T: Data>(&'a mut [T]);

impl<'a, T: Data> Received<'a, T> {
    #[inline]
    pub fn new(buffer: &'a mut [T]) -> Self {
        Self(buffer)
    }

    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        Self::unchecked(self.0)
    }

    /// The caller must drop a `Received` over `buffer` before the user sees it again.
    #[inline]
    #[allow(unsafe_code)]
    pub fn unchecked(buffer: &mut [T]) -> &mut [u8] {
        // SAFETY: `NoUninit` leaves no padding to expose. The elements are not read as `T` until
        // the drop below has made them valid. If a future that holds this is leaked instead, the
        // bytes are still those of a peer's values of the same type.
        unsafe { std::slice::from_raw_parts_mut(buffer.as_mut_ptr().cast(), size_of_val(buffer)) }
    }
}

impl<T: Data> Drop for Received<'_, T> {
    #[inline]
    fn drop(&mut self) {
        for element in self.bytes().chunks_exact_mut(size_of::<T>().max(1)) {
            if !T::is_valid_bit_pattern(&bytemuck::pod_read_unaligned(element)) {
                element.fill(0);
            }
        }
    }
}
