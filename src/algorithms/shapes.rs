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

/// The powers of two below `size`.
pub(super) fn doublings(size: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..size.next_power_of_two().ilog2()).map(|power| 1 << power)
}

/// A tree in which every subtree is a run of ranks. Runs join in pairs, and one is held by the root
/// if it has that rank, and otherwise by its first.
#[derive(Debug, Clone, Copy)]
pub(super) struct Binomial {
    pub size: usize,
    pub root: usize,
}

impl Binomial {
    fn holder(self, rank: usize, length: usize) -> usize {
        if rank / length == self.root / length { self.root } else { rank / length * length }
    }

    /// The length of the longest run that `rank` holds, if there were no end to the ranks.
    fn reach(self, rank: usize) -> usize {
        let passed_on = doublings(self.size).find(|&length| self.holder(rank, 2 * length) != rank);
        passed_on.unwrap_or(self.size.next_power_of_two())
    }

    /// The ranks of the subtree under `rank`.
    pub fn run(self, rank: usize) -> Range<usize> {
        let length = self.reach(rank);
        rank / length * length..self.size.min(rank / length * length + length)
    }

    pub fn parent(self, rank: usize) -> Option<usize> {
        (rank != self.root).then(|| self.holder(rank, 2 * self.reach(rank)))
    }

    /// From the nearest run to the farthest.
    pub fn children(self, rank: usize) -> impl DoubleEndedIterator<Item = usize> {
        let holders =
            doublings(self.reach(rank)).map(move |length| self.holder(rank ^ length, length));
        holders.filter(move |&child| child < self.size)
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
    fn a_binomial_subtree_is_its_rank_and_the_runs_of_its_children() {
        for tree in (1..=64).flat_map(|size| (0..size).map(move |root| Binomial { size, root })) {
            assert_eq!(tree.run(tree.root), 0..tree.size);
            for rank in 0..tree.size {
                let mut run = rank..rank + 1;
                for child in tree.children(rank) {
                    let joined = tree.run(child);
                    assert!(
                        tree.parent(child) == Some(rank)
                            && (joined.end == run.start || joined.start == run.end)
                    );
                    run = run.start.min(joined.start)..run.end.max(joined.end);
                }
                assert_eq!(run, tree.run(rank));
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
