//! Memory that calls reuse.

use crate::types::NoMemory;

/// A reusable buffer that starts on a cache line.
#[derive(Default)]
pub(crate) struct Scratch(Vec<Line>);

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl Scratch {
    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> Result<(), NoMemory> {
        if self.0.len() * size_of::<Line>() < bytes { self.grow(bytes) } else { Ok(()) }
    }

    #[cold]
    fn grow(&mut self, bytes: usize) -> Result<(), NoMemory> {
        let lines = bytes.div_ceil(size_of::<Line>());
        self.0.try_reserve_exact(lines - self.0.len()).map_err(|_| NoMemory(bytes as u64))?;
        self.0.resize(lines, Line([0; 64]));
        Ok(())
    }

    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
