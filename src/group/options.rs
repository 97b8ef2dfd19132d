//! What `within` and `label` ask of one call.

use super::Group;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Options {
    pub timeout_ms: Option<u64>,
    pub label: Option<&'static str>,
}

impl Options {
    #[inline]
    pub fn label(&self) -> Option<&str> {
        self.label
    }
}

impl Group {
    /// Every public call does this before it returns its future, so that one with a bad argument, or
    /// one that is never polled, leaves nothing to the next.
    #[inline]
    pub(crate) fn claim_options(&mut self) -> Options {
        std::mem::take(&mut self.next)
    }

    /// Lets a test change how one rank chooses its algorithms, once the group has formed.
    #[doc(hidden)]
    pub fn retune(&mut self, tuning: crate::types::Tuning) {
        self.topology.tuning = tuning;
    }
}
