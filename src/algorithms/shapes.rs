//! Who talks to whom, and about which bytes: pure arithmetic.

use std::ops::Range;

/// Where each rank's part of a buffer lies.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Spans<'a> {
    /// Parts of this many bytes.
    Even(usize),
    /// Each part's start, and then the last one's end.
    Offsets(&'a [usize]),
}

impl Spans<'_> {
    #[inline]
    pub fn of(self, rank: usize) -> Range<usize> {
        self.across(rank..rank + 1)
    }

    #[inline]
    pub fn across(self, ranks: Range<usize>) -> Range<usize> {
        match self {
            Self::Even(length) => ranks.start * length..ranks.end * length,
            Self::Offsets(offsets) => offsets[ranks.start]..offsets[ranks.end],
        }
    }

    #[inline]
    pub(super) fn longest(self) -> usize {
        match self {
            Self::Even(length) => length,
            Self::Offsets(offsets) => {
                offsets.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0)
            }
        }
    }
}

/// How many blocks of `size` make `length`. An empty buffer is one block, so that ranks still meet.
#[inline]
pub(super) fn blocks(length: usize, size: usize) -> usize {
    if length <= size { 1 } else { length.div_ceil(size) }
}

/// The `index`th block of `range`, which is empty past its end.
#[inline]
pub(super) fn block(range: &Range<usize>, size: usize, index: usize) -> Range<usize> {
    let start = (range.start + index * size).min(range.end);
    start..(start + size).min(range.end)
}

/// The greatest multiple of `width` up to `bytes`, but at least one element.
#[inline]
pub(super) fn whole(bytes: usize, width: usize) -> usize {
    (bytes / width).max(1) * width
}

/// The size of each slice when `length` is cut in `parts` between elements. The last may be shorter.
#[inline]
pub(super) fn slice_size(length: usize, parts: usize, width: usize) -> usize {
    (length / width).div_ceil(parts) * width
}

/// A tree over the positions `0..size`, in which each has up to `radix` children.
#[derive(Debug, Clone, Copy)]
pub(super) struct Tree {
    pub size: usize,
    pub root: usize,
    pub radix: usize,
}

impl Tree {
    /// The distance from the root around the ring, which is the index in a heap.
    #[inline]
    fn index(self, position: usize) -> usize {
        if position >= self.root { position - self.root } else { position + self.size - self.root }
    }

    #[inline]
    fn position(self, index: usize) -> usize {
        if index + self.root < self.size {
            index + self.root
        } else {
            index + self.root - self.size
        }
    }

    #[inline]
    pub fn parent(self, position: usize) -> Option<usize> {
        let before = self.index(position).checked_sub(1)?;
        Some(self.position(if before < self.radix { 0 } else { before / self.radix }))
    }

    #[inline]
    pub fn children(self, position: usize) -> impl Iterator<Item = usize> {
        let first = self.index(position) * self.radix + 1;
        (first..(first + self.radix).min(self.size)).map(move |index| self.position(index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_reaches_every_position_once() {
        for size in 1..=64 {
            for (root, radix) in
                (0..size).flat_map(|root| [1, 2, 8, size].map(|radix| (root, radix)))
            {
                let (tree, mut reached) = (Tree { size, root, radix }, vec![root]);
                for next in 0..size {
                    let parent = reached[next];
                    reached.extend(
                        tree.children(parent)
                            .inspect(|&child| assert_eq!(tree.parent(child), Some(parent))),
                    );
                }
                reached.sort_unstable();
                assert_eq!((tree.parent(root), reached), (None, (0..size).collect()));
            }
        }
    }

    #[test]
    fn slices_cover_a_range_and_split_no_element() {
        for (parts, elements, width) in
            (1..=64).flat_map(|n| (0..130).flat_map(move |e| [1, 4, 12].map(|w| (n, e, w))))
        {
            let range = 24..24 + elements * width;
            let slices =
                (0..parts).map(|index| block(&range, slice_size(range.len(), parts, width), index));
            assert!(slices.clone().all(|slice| slice.len() % width == 0));
            assert!(slices.flatten().eq(range.clone()));
        }
    }
}
