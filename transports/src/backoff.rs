//! What comes before a park: spin if there is a core to spare, then yield while that is cheap.

use std::time::{Duration, Instant};

/// Long enough for a peer to finish a block, and to come out of a park of its own.
const SPIN: Duration = Duration::from_micros(100);
/// Reading the clock costs as much as a look at shared memory.
const SPINS_PER_CLOCK: u32 = 32;
const YIELDS: u32 = 48;
/// A yield this slow, for each of up to four ranks that share the core, gave a whole time slice to
/// an unrelated program.
const SLOW_YIELD: Duration = Duration::from_micros(500);
/// One slow yield may be a hiccup, so the ban starts short and grows while they keep coming.
const SHORTEST_BAN: Duration = Duration::from_millis(1);
const LONGEST_BAN: Duration = Duration::from_millis(256);
/// This many fast yields in a row show that the other program has gone.
const TRUSTED: u32 = 64;
/// This many steps with no wait between them show that a peer had run ahead.
const BACKLOG: usize = 32;
/// Roughly the nanoseconds of work after which a task lets its executor run others.
const BUDGET: usize = 1_000_000;

/// How far one wait has got.
#[derive(Debug, Clone, Copy, Default)]
struct Wait {
    spins: u32,
    yields: u32,
    since: Option<Instant>,
    spun: bool,
}

/// How one rank waits, and what it has learnt about its core.
#[derive(Debug, Clone, Copy, Default)]
pub struct Backoff {
    wait: Wait,
    may_spin: bool,
    /// The last yield went briefly to another thread. That is most likely a peer which the kernel
    /// has put on this core, and which a spin would only keep waiting.
    shares_core: bool,
    switches: libc::c_long,
    slow_yield: Duration,
    yield_ban: Option<Instant>,
    last_ban: Duration,
    fast_yields: u32,
    steps: usize,
    work: usize,
}

impl Backoff {
    /// It spins only if each rank has a core.
    pub fn new(ranks_per_core: usize) -> Self {
        let slow_yield = SLOW_YIELD * ranks_per_core.clamp(1, 4) as u32;
        Self { may_spin: ranks_per_core <= 1, slow_yield, ..Self::default() }
    }

    /// Starts a new wait. Call it after any progress.
    #[inline]
    pub fn reset(&mut self) {
        self.wait = Wait::default();
    }

    /// Leaves this wait no spins or yields.
    #[inline]
    pub fn exhaust(&mut self) {
        (self.wait.spun, self.wait.yields) = (true, YIELDS);
    }

    /// Chooses whether to spin at all, and gives the choice before.
    pub fn allow_spinning(&mut self, allowed: bool) -> bool {
        std::mem::replace(&mut self.may_spin, allowed)
    }

    /// How many looks are worth taking before the first [`pause`](Self::pause).
    #[inline]
    pub fn brief_spins(&self) -> u32 {
        if self.may_spin { SPINS_PER_CLOCK } else { 1 }
    }

    /// Counts a step that moved `bytes`, and says whether it is time to let other tasks run.
    #[inline]
    pub fn budget_spent(&mut self, bytes: usize) -> bool {
        self.steps = self.steps.wrapping_add(1);
        self.work += 200 + bytes / 4;
        self.work > BUDGET
    }

    /// Call when other tasks have had their turn.
    pub fn renew_budget(&mut self) {
        self.work = 0;
    }

    /// Spins or yields once, or returns false if it is time to park.
    #[inline]
    pub fn pause(&mut self) -> bool {
        self.work += 100;
        if self.may_spin && !self.shares_core && !self.wait.spun {
            self.wait.spins += 1;
            if self.wait.spins.is_multiple_of(SPINS_PER_CLOCK) {
                let now = Instant::now();
                self.wait.spun = now - *self.wait.since.get_or_insert(now) > SPIN;
            }
            std::hint::spin_loop();
            return true;
        }
        self.try_yield()
    }

    fn try_yield(&mut self) -> bool {
        if self.wait.yields >= YIELDS {
            return false;
        }
        // The last slow yield went to a peer, whose every send would have to wake a parked rank.
        if std::mem::take(&mut self.steps) >= BACKLOG && !self.may_spin {
            (self.yield_ban, self.last_ban) = (None, Duration::ZERO);
        }
        let before = Instant::now();
        if self.yield_ban.is_some_and(|until| before < until) {
            self.wait.yields = YIELDS;
            return false;
        }
        self.wait.yields += 1;
        std::thread::yield_now();
        let after = Instant::now();
        let slow = after - before > self.slow_yield;
        if self.may_spin {
            let switches = switches();
            self.shares_core = std::mem::replace(&mut self.switches, switches) != switches && !slow;
        }
        if slow {
            let recurs = std::mem::take(&mut self.fast_yields) < TRUSTED;
            self.last_ban = (self.last_ban * 4 * recurs.into()).clamp(SHORTEST_BAN, LONGEST_BAN);
            self.yield_ban = Some(after + self.last_ban);
        } else {
            self.fast_yields = self.fast_yields.saturating_add(1);
        }
        true
    }
}

/// How often this thread has given way to another while it could have run. Only Linux says.
#[allow(unsafe_code)]
fn switches() -> libc::c_long {
    #[cfg(target_os = "linux")]
    // SAFETY: `rusage` holds only integers, and the call writes one such struct.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage.ru_nivcsw
    }
    #[cfg(not(target_os = "linux"))]
    0
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;
    use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
    use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

    /// Waits in vain beside a thread on the same core, and says whether the next wait would spin.
    fn spins_beside_another_thread(slow_yield: Duration) -> bool {
        let mut core = CpuSet::new();
        core.set(sched_getcpu());
        sched_setaffinity(None, &core).unwrap();
        let (mut backoff, done) =
            (Backoff { slow_yield, ..Backoff::new(1) }, AtomicBool::new(false));
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Relaxed) {
                    std::thread::yield_now();
                }
            });
            // The kernel may let a thread that yields run on.
            let gave_way = (0..100_000).any(|_| {
                let before = switches();
                backoff.yield_ban = None;
                backoff.reset();
                backoff.try_yield();
                backoff.switches != before
            });
            done.store(true, Relaxed);
            assert!(gave_way);
        });
        backoff.reset();
        backoff.pause();
        backoff.wait.spins > 0
    }

    #[test]
    fn a_peer_on_the_same_core_is_not_kept_waiting_by_a_spin() {
        assert!(!spins_beside_another_thread(Duration::MAX));
    }

    #[test]
    fn a_program_that_keeps_the_core_for_long_is_no_reason_not_to_spin() {
        assert!(spins_beside_another_thread(Duration::ZERO));
    }
}
