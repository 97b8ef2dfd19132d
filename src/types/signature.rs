//! What every message says about its call.

use crate::{Op, types::TypeTag};
use serde::{Deserialize, Serialize};
use std::fmt;

macro_rules! operations {
    ($($variant:ident $name:literal),*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub(crate) enum Operation { $($variant),* }

        impl Operation {
            /// In the order of their codes on the wire.
            const NAMES: &[&str] = &[$($name),*];
        }
    };
}

operations!(
    Connect "connect", Barrier "barrier", Allreduce "allreduce", AllreduceMany "allreduce_many",
    AllreduceWith "allreduce_with", Reduce "reduce", ReduceScatter "reduce_scatter",
    Allgather "allgather", Allgatherv "allgatherv", AllgathervInto "allgatherv_into",
    AllgatherValues "allgather_values", Broadcast "broadcast", BroadcastValue "broadcast_value",
    Gather "gather", Gatherv "gatherv", GathervInto "gatherv_into", Scatter "scatter",
    Alltoall "alltoall", Alltoallv "alltoallv", Split "split", Shrink "shrink", Grow "grow",
    ReduceScatterv "reduce_scatterv", Scatterv "scatterv", Send "send", Recv "recv", SendRecv "send_recv"
);

impl Operation {
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }

    #[inline]
    pub fn is_message(self) -> bool {
        matches!(self, Self::Send | Self::Recv | Self::SendRecv)
    }

    /// Whether no rank can leave the call before all have entered it.
    #[inline]
    pub fn synchronises(self) -> bool {
        use Operation::*;
        !matches!(
            self,
            Reduce
                | Broadcast
                | BroadcastValue
                | Gather
                | Gatherv
                | GathervInto
                | Scatter
                | Scatterv
                | Grow
        ) && !self.is_message()
    }
}

/// A call's number, operation, element type, length, root and counts. Ranks must agree on it all.
///
/// The words are the number; the operation, reduction and root; the length; and the type with a
/// hash of the counts. A field that is absent is zero, and one that is present is stored plus one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Signature(pub [u64; 4]);

impl Signature {
    #[inline]
    pub fn new(operation: Operation) -> Self {
        Self([0, operation as u64, 0, 0])
    }

    #[inline]
    pub fn op(mut self, op: Op) -> Self {
        self.0[1] |= (op as u64 + 1) << 8;
        self
    }

    #[inline]
    pub fn root(mut self, root: usize) -> Self {
        self.0[1] |= (root as u64).wrapping_add(1) << 16;
        self
    }

    #[inline]
    pub fn length(mut self, length: usize) -> Self {
        self.0[2] = (length as u64).wrapping_add(1);
        self
    }

    #[inline]
    pub fn of(mut self, element: impl Into<TypeTag>) -> Self {
        self.0[3] |= u64::from(element.into().0);
        self
    }

    /// The hash takes the upper bits of two words, for 56 bits in all.
    pub fn counts(mut self, counts: impl Iterator<Item = usize>) -> Self {
        let hash = crate::fingerprint(counts.map(|count| (count as u64).to_le_bytes())) | 1;
        self.0[3] |= hash << 32;
        self.0[1] |= hash >> 40 << 40;
        self
    }

    #[inline]
    pub fn number(self) -> u64 {
        self.0[0]
    }

    /// As in "allreduce #812".
    pub fn title(self) -> String {
        let name = Operation::NAMES.get(self.0[1] as u8 as usize).unwrap_or(&"an unknown call");
        match self.number() {
            0 => (*name).to_owned(),
            number => format!("{name} #{number}"),
        }
    }
}

/// A signature as it travels: the upper half of its number gives way to a digest of earlier calls.
///
/// Ranks that all only send in a call, such as two roots of a broadcast, cannot see that they
/// disagree. The digest shows it in the next call, even one that uses other links.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Head(pub [u64; 4]);

impl Head {
    #[inline]
    pub fn new(mut call: Signature, digest: Digest) -> Self {
        call.0[0] = u64::from(call.number() as u32) | digest.0 & !u64::from(u32::MAX);
        Self(call.0)
    }

    /// The call that this stands for, given one of about the same time.
    pub fn call(mut self, near: Signature) -> Signature {
        let ahead = (self.0[0] as u32).wrapping_sub(near.number() as u32) as i32;
        self.0[0] = near.number().wrapping_add_signed(ahead.into());
        Signature(self.0)
    }
}

/// A hash of the calls so far that did not synchronise.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Digest(u64);

impl Digest {
    #[inline]
    pub fn add(&mut self, call: Signature) {
        let mix = |hash: u64, word: u64| {
            (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        };
        self.0 = call.0.into_iter().chain([0]).fold(self.0, mix);
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [_, what, length, kind] = self.0;
        let element =
            Some(TypeTag(kind as u32)).filter(|&tag| tag != TypeTag::NONE).map(TypeTag::name);
        let details = [
            Op::ALL.get(usize::from((what >> 8) as u8).wrapping_sub(1)).map(Op::to_string),
            match (length.checked_sub(1), element) {
                (Some(length), Some(element)) => Some(format!("{length} of {element}")),
                (_, element) => element,
            },
            (what >> 16 & 0xff_ffff).checked_sub(1).map(|root| format!("root {root}")),
            (kind >> 32 != 0).then(|| format!("counts that hash to {:08x}", kind >> 32)),
        ];
        match details.into_iter().flatten().collect::<Vec<_>>().join(", ") {
            none if none.is_empty() => out.write_str(&self.title()),
            details => write!(out, "{} ({details})", self.title()),
        }
    }
}
