//! The mapping, and where each thing lies in it.
#![allow(unsafe_code)]

use super::{Pipe, ShmSlots, pipe, sleep::Flag, slots};
use crate::Waker;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::{
    io,
    os::fd::OwnedFd,
    ptr::NonNull,
    slice,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

/// Processors fetch cache lines in pairs, so words with different writers stay this far apart.
pub(super) const APART: usize = 128;
const PAGE: usize = 4096;
/// What one member's outgoing rings take together, at most.
const RINGS: usize = 2 << 20;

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
        let ring = Self::ring_among(members);
        // Large buffers start near the start of a page, and on AMD a copy takes twice as long if its
        // target lies just after its source within their pages.
        let slots = (members * APART).next_multiple_of(PAGE) + PAGE / 2;
        Self { members, ring, slots, rings: slots + 2 * members * slots::SLOT }
    }

    /// Just one pipe, between two of a host's `ranks`.
    #[cfg(target_os = "linux")]
    pub fn pair(ranks: usize) -> Self {
        Self { members: 2, ring: Self::ring_among(ranks), slots: 0, rings: PAGE + PAGE / 2 }
    }

    fn ring_among(ranks: usize) -> usize {
        1 << (RINGS / ranks.max(1)).clamp(PAGE, 512 << 10).ilog2()
    }

    pub fn length(&self) -> usize {
        self.rings + self.members * (self.members - 1) * (pipe::CONTROL + self.ring)
    }

    #[inline]
    pub fn slot(&self, member: usize, round: u64) -> usize {
        self.slots + (2 * member + (round & 1) as usize) * slots::SLOT
    }

    pub fn ring(&self, from: usize, to: usize) -> usize {
        let index = from * (self.members - 1) + to - usize::from(to > from);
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
    wakers: Vec<Arc<Waker>>,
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

    /// By one writer, by any, or not at all.
    pub fn ask_to_be_woken(&self, by: Option<Option<usize>>) {
        match by {
            Some(writer) => self.flag(self.me).announce(writer),
            None => self.flag(self.me).withdraw(),
        }
    }

    /// Call after publishing: wakes those of `members` that sleep until this member writes.
    #[inline]
    pub fn wake(&self, members: impl Iterator<Item = usize>) {
        AtomicU64::fence();
        for member in members {
            if self.flag(member).claim(self.me) {
                self.wakers[member].wake();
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
    pub(super) fn map(
        memory: &OwnedFd,
        geometry: Geometry,
        wakers: Vec<Arc<Waker>>,
        me: usize,
    ) -> io::Result<Self> {
        let (length, access) = (geometry.length(), ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel chooses the address, so nothing that exists is replaced.
        let base =
            unsafe { mmap(std::ptr::null_mut(), length, access, MapFlags::SHARED, memory, 0) }?;
        let base = NonNull::new(base.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        let mapping = Mapping { base, length, geometry, me, wakers };
        // A page lands in the memory nearest to whoever touches it first. All other pages are written
        // before they are read, but a slot's first is watched by those who wait for its member.
        for round in (0..2).filter(|_| geometry.slots > 0) {
            mapping.words::<1>(geometry.slot(me, round))[0].store(0, Relaxed);
        }
        Ok(Self(Arc::new(mapping)))
    }

    /// The bytes that a segment for `members` ranks takes once every page has been touched.
    pub fn length(members: usize) -> usize {
        Geometry::new(members).length()
    }

    /// Gives this member's side of the slots, its waker, and a pipe to each other member in `present`.
    ///
    /// The slots wait only for those in `present`, which must list the same members, in the same order,
    /// on each of them. Their methods number members by their place in that list.
    pub fn split(self, present: &[usize]) -> (ShmSlots, ShmWaker, Vec<Pipe>) {
        let others = present.iter().filter(|&&member| member != self.0.me);
        let pipes = others.map(|&member| Pipe::new(self.0.clone(), member)).collect();
        (ShmSlots::new(self.0.clone(), present), ShmWaker(self.0), pipes)
    }

    #[cfg_attr(not(target_os = "linux"), allow(dead_code))]
    pub(super) fn into_pipe(self) -> Pipe {
        let peer = 1 - self.0.me;
        Pipe::new(self.0, peer)
    }
}

/// How the other members wake this one.
#[derive(Debug)]
pub struct ShmWaker(Arc<Mapping>);

impl ShmWaker {
    /// Asks one member, or all, for a wake-up. Look once more before parking.
    pub fn announce(&self, writer: Option<usize>) {
        self.0.ask_to_be_woken(Some(writer));
    }

    /// Takes that back.
    pub fn withdraw(&self) {
        self.0.ask_to_be_woken(None);
    }

    /// What to park on.
    pub fn waker(&self) -> &Waker {
        &self.0.wakers[self.0.me]
    }
}
