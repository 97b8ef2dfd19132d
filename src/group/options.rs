//! What `within`, `label` and `compress` ask of one call.

use super::Group;
use crate::{
    Compression,
    monitor::Limit,
    types::{Label, Scalar, signature::CallName},
};
use std::{sync::Arc, time::Duration};

#[derive(Debug, Clone, Default)]
pub(crate) struct Options {
    pub limit: Option<Limit>,
    pub compression: Option<Compression>,
    pub label: Option<Label>,
    pub name: Option<CallName>,
}

impl Group {
    /// Gives the next call, and only that, its own timeout: `group.within(limit).barrier()`.
    pub fn within(&mut self, limit: Duration) -> &mut Self {
        self.next.limit = Some(Limit::within(limit));
        self
    }

    /// Names the next call in errors, straggler reports and traces:
    /// `group.label("gradients").allreduce(..)`.
    ///
    /// All ranks must give a collective call the same label, or none. Otherwise they get
    /// [`Mismatch`](crate::ErrorKind::Mismatch), which catches like calls that ranks make in different
    /// orders. [`Builder::check_labels`](crate::Builder::check_labels) turns that off. The labels of
    /// messages are never compared.
    ///
    /// A straggler report tells 256 labels apart, and puts any more under `(other labels)`.
    pub fn label(&mut self, label: &'static str) -> &mut Self {
        self.next.label = Some(Label::Static(label));
        self
    }

    /// Like [`label`](Self::label), for a name that is made at run time.
    pub fn label_owned(&mut self, label: impl Into<Arc<str>>) -> &mut Self {
        self.next.label = Some(Label::Shared(label.into()));
        self
    }

    /// Gives the next call, and only that, its own [`Compression`], which must be the same on all
    /// ranks: `group.compress(Compression::Int8).allreduce(..)`. Unlike the group's setting, this
    /// also compresses `f64`.
    pub fn compress(&mut self, compression: Compression) -> &mut Self {
        self.next.compression = Some(compression);
        self
    }

    /// The compression that a call on `scalar` asks for.
    #[inline]
    pub(super) fn compression_of(&self, options: &Options, scalar: Scalar) -> Compression {
        match options.compression.or(self.usual.compression) {
            Some(chosen) => chosen,
            // A program uses f64 where it needs precision, as for counts, which a setting must not spoil.
            None if scalar == Scalar::F64 => Compression::None,
            None => self.context.settings.compression,
        }
    }

    /// Gives the next collective call the name that a binding's user knows it by.
    #[doc(hidden)]
    #[inline]
    pub fn call_as(&mut self, name: Option<CallName>) -> &mut Self {
        self.next.name = name;
        self
    }

    /// Every public call does this before it returns its future, so that one with a bad argument, or
    /// one that is never polled, leaves nothing to the next.
    #[inline]
    pub(crate) fn claim_options(&mut self) -> Options {
        std::mem::take(&mut self.next)
    }

    /// Lets a test change how one rank chooses its algorithms, once the group has formed.
    #[doc(hidden)]
    pub fn retune(&mut self, tuning: crate::types::Tuning) {
        (self.topology.tuning, self.short) = (tuning, None);
    }
}
