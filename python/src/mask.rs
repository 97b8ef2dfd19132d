//! Signal masks. Our threads block every signal, but the user's code that runs on them must not
//! inherit that, or a process that it starts could not be interrupted.
#![allow(unsafe_code)]

/// The signals that a thread blocks.
#[derive(Clone, Copy)]
pub struct Mask(libc::sigset_t);

impl Mask {
    pub fn of_this_thread() -> Self {
        Self::exchange(None)
    }

    /// Runs `code` with this mask, and then restores the thread's own.
    pub fn apply<T>(self, code: impl FnOnce() -> T) -> T {
        let own = Self::exchange(Some(&self));
        let value = code();
        Self::exchange(Some(&own));
        value
    }

    /// Sets the thread's mask if there is a `new` one, and gives the one before.
    fn exchange(new: Option<&Self>) -> Self {
        let new = new.map_or(std::ptr::null(), |mask| &raw const mask.0);
        // SAFETY: zeroes are a valid set, and each pointer is null or points to a live set.
        unsafe {
            let mut old = std::mem::zeroed();
            libc::pthread_sigmask(libc::SIG_SETMASK, new, &raw mut old);
            Self(old)
        }
    }
}
