//! How a call is carried out.

macro_rules! schemes {
    ($($variant:ident $name:literal),*) => {
        /// An algorithm. Several kinds of call may each have one of the same name.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Scheme { $($variant),* }

        impl Scheme {
            /// In the order of their codes on the wire.
            pub const NAMES: &[&str] = &[$($name),*];
        }
    };
}

schemes!(
    Direct "direct", Slots "slots", SlicedSlots "sliced slots", PairInPlace "pair in place",
    OneShot "one-shot", Doubling "doubling", Halving "halving", ReduceScatterAllgather "reduce-scatter-allgather", Tree "tree",
    Chain "chain", Packed "packed"
);

/// An algorithm, and every number that shapes what it sends. Algorithms have no thresholds of their
/// own, and a call's head carries a hash of this, so ranks that chose differently refuse each other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Plan {
    pub scheme: Scheme,
    /// The bytes that move at a time.
    pub block: usize,
    /// How widely the work spreads: the children in a tree, or the owners of slices.
    pub fan: usize,
    /// How many blocks are in flight.
    pub depth: usize,
}

impl Plan {
    #[inline]
    pub const fn new(scheme: Scheme, block: usize) -> Self {
        Self { scheme, block, fan: 0, depth: 0 }
    }

    #[inline]
    pub fn hash(self) -> u64 {
        let Self { scheme, block, fan, depth } = self;
        let words = [scheme as usize, block, fan, depth];
        words.into_iter().fold(0, |hash, word| mix(hash, word as u64))
    }
}

/// Adds a word to a hash whose upper bits are the best.
#[inline]
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
