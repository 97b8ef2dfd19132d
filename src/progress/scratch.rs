//! Memory that calls reuse.

/// A reusable buffer that starts on a cache line.
#[derive(Default)]
pub(crate) struct Scratch(Vec<Line>);

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([u8; 64]);

impl Scratch {
    #[inline]
    pub fn reserve(&mut self, bytes: usize) {
        if self.0.len() * size_of::<Line>() < bytes {
            self.0.resize(bytes.div_ceil(size_of::<Line>()), Line([0; 64]));
        }
    }

    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}
