//! The mapping, and where each thing lies in it.
#![allow(unsafe_code)]

use super::{Pipe, ShmSlots, pipe, sleep::Flag, slots};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::{
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    ptr::NonNull,
    slice,
    sync::{Arc, atomic::AtomicU64},
};

/// Processors fetch cache lines in pairs, so words with different writers stay this far apart.
pub(super) const APART: usize = 128;
const PAGE: usize = 4096;
/// What one member's outgoing rings of one channel take together, at most.
const RINGS: usize = 2 << 20;

/// Each pair of members has a pipe for each of these.
#[derive(Debug, Clone, Copy)]
pub enum Channel {
    /// Collective calls.
    Calls,
    /// Tagged messages.
    Messages,
}

/// The sleep flags come first, then two slots a member, then the rings.
#[derive(Debug, Clone, Copy)]
pub(super) struct Geometry {
    pub members: usize,
    /// The bytes of payload in one ring: a power of two.
    pub ring: usize,
    slots: usize,
    rings: usize,
}

impl Geometry {
    pub fn new(members: usize) -> Self {
        let ring = 1 << (RINGS / members.max(1)).clamp(PAGE, 512 << 10).ilog2();
        // Large buffers start near the start of a page, and on AMD a copy takes twice as long if its
        // target lies just after its source within their pages.
        let slots = (members * APART).next_multiple_of(PAGE) + PAGE / 2;
        Self { members, ring, slots, rings: slots + 2 * members * slots::SLOT }
    }

    pub fn length(&self) -> usize {
        self.rings + 2 * self.members * self.members * (pipe::CONTROL + self.ring)
    }

    #[inline]
    pub fn slot(&self, member: usize, round: u64) -> usize {
        self.slots + (2 * member + (round & 1) as usize) * slots::SLOT
    }

    pub fn ring(&self, channel: Channel, from: usize, to: usize) -> usize {
        let index = (channel as usize * self.members + from) * self.members + to;
        self.rings + index * (pipe::CONTROL + self.ring)
    }
}

/// One member's mapping. Every access is checked against its length.
#[derive(Debug)]
pub(super) struct Mapping {
    base: NonNull<u8>,
    length: usize,
    pub geometry: Geometry,
    pub me: usize,
    doorbells: Vec<OwnedFd>,
}

// SAFETY: the mapping belongs to no thread, and its safe methods hand out only atomics.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    #[inline]
    fn at(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= self.length && length <= self.length - offset);
        self.base.as_ptr().wrapping_add(offset)
    }

    /// The `N` words at `offset`, which no member ever accesses as bytes.
    #[inline]
    pub fn words<const N: usize>(&self, offset: usize) -> &[AtomicU64; N] {
        assert!(offset.is_multiple_of(8));
        // SAFETY: they are in bounds and aligned, and live as long as the mapping.
        unsafe { &*self.at(offset, 8 * N).cast() }
    }

    /// # Safety
    /// No member may write to the range while the slice lives.
    #[inline]
    pub unsafe fn bytes(&self, offset: usize, length: usize) -> &[u8] {
        // SAFETY: it is in bounds, and the caller rules out writers.
        unsafe { slice::from_raw_parts(self.at(offset, length), length) }
    }

    /// # Safety
    /// No member may otherwise read or write the range while the slice lives.
    #[inline]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn bytes_mut(&self, offset: usize, length: usize) -> &mut [u8] {
        // SAFETY: it is in bounds, and the caller rules out other users.
        unsafe { slice::from_raw_parts_mut(self.at(offset, length), length) }
    }

    /// Starts to bring a cache line to this core, where the processor has a hint for that.
    #[inline]
    pub fn prefetch_to_write(&self, offset: usize) {
        let _line = self.at(offset, 1);
        // SAFETY: the hint changes no memory and cannot fault.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) _line, options(nostack, readonly, preserves_flags));
        }
    }

    #[inline]
    fn flag(&self, member: usize) -> &AtomicU64 {
        &self.words::<1>(member * APART)[0]
    }

    /// Set by any member that finds its pipe of messages to `member` full.
    pub fn pressure(&self, member: usize) -> &AtomicU64 {
        &self.words::<1>(member * APART + APART / 2)[0]
    }

    /// Call after publishing: rings those of `members` that sleep until this member writes.
    #[inline]
    pub fn wake(&self, members: impl Iterator<Item = usize>) {
        AtomicU64::fence();
        for member in members {
            if self.flag(member).claim(self.me) {
                // A counter too full to add to is already ringing.
                let _ = rustix::io::write(&self.doorbells[member], &1u64.to_ne_bytes());
            }
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and every slice of it borrowed from `self`.
        let _ = unsafe { munmap(self.base.as_ptr().cast(), self.length) };
    }
}

/// One member's view of a host's shared memory, to be taken apart.
#[derive(Debug)]
pub struct Segment(Arc<Mapping>);

impl Segment {
    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub(super) fn map(memory: &OwnedFd, doorbells: Vec<OwnedFd>, me: usize) -> io::Result<Self> {
        let geometry = Geometry::new(doorbells.len());
        let (length, access) = (geometry.length(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address, so nothing that exists is replaced.
        let base =
            unsafe { mmap(std::ptr::null_mut(), length, access, MapFlags::SHARED, memory, 0) }?;
        let base = NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self(Arc::new(Mapping { base, length, geometry, me, doorbells })))
    }

    /// The bytes that a segment for `members` ranks takes once every page has been touched.
    pub fn length(members: usize) -> usize {
        Geometry::new(members).length()
    }

    /// Gives this member's slots, its doorbell, and for each member a pipe of each [`Channel`].
    ///
    /// The slots wait only for those in `present`, which must list the same members, in the same
    /// order, on each of them. Their methods number members by their place in that list.
    pub fn split(self, present: &[usize]) -> (ShmSlots, Doorbell, Vec<[Pipe; 2]>) {
        let pipes = |peer| {
            [Channel::Calls, Channel::Messages].map(|on| Pipe::new(self.0.clone(), on, peer))
        };
        let pipes = (0..self.0.geometry.members).map(pipes).collect();
        (ShmSlots::new(self.0.clone(), present), Doorbell(self.0), pipes)
    }
}

/// How the other members wake this one.
#[derive(Debug)]
pub struct Doorbell(Arc<Mapping>);

impl Doorbell {
    pub(crate) fn announce(&self, writer: Option<usize>) {
        self.0.flag(self.0.me).announce(writer);
    }

    pub(crate) fn withdraw(&self) {
        self.0.flag(self.0.me).withdraw();
    }

    pub(crate) fn descriptor(&self) -> RawFd {
        self.0.doorbells[self.0.me].as_raw_fd()
    }

    pub(crate) fn silence(&self) {
        let _ = rustix::io::read(&self.0.doorbells[self.0.me], &mut [0; 8]);
    }
}
