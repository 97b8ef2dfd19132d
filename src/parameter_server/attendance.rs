//! Where each worker stands with one server. It has no clock and does no I/O.

use crate::types::error::listed;
use crate::{Error, ErrorKind};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Presence {
    /// It has never connected.
    #[default]
    Expected,
    Connected,
    /// Its link has closed, and it still has time to open another.
    Lapsed,
    /// It is gone or silent, and there is still time for another process to take its place.
    Vacant,
    Exited,
    Frozen,
}

#[derive(Clone, Default)]
struct Place {
    presence: Presence,
    completed: bool,
    /// Tells a worker from a later process with the same number.
    session: u64,
    /// Counts its links, so that news of an old one is ignored.
    link: u64,
    /// Its host and process.
    whereabouts: Option<String>,
}

#[derive(Clone)]
pub(super) struct Attendance(Vec<Place>);

impl Attendance {
    pub fn new(workers: usize) -> Self {
        Self(vec![Place::default(); workers])
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Seats a worker and numbers its link, unless another process holds the place.
    pub fn connect(&mut self, worker: usize, session: u64, whereabouts: &str) -> Option<u64> {
        let place = &mut self.0[worker];
        if place.is_here() && place.session != session {
            return None;
        }
        let (link, whereabouts) = (place.link + 1, Some(whereabouts.to_owned()));
        *place = Place { presence: Presence::Connected, session, link, whereabouts, ..*place };
        Some(link)
    }

    /// Whether another process has taken the place since `session` had it.
    pub fn is_replaced(&self, worker: usize, session: u64) -> bool {
        self.0[worker].link > 0 && self.0[worker].session != session
    }

    /// Expects every worker again, since all have steps to repeat.
    pub fn start_over(&mut self) {
        for place in &mut self.0 {
            place.completed = false;
            if !place.is_here() {
                place.presence = Presence::Expected;
            }
        }
    }

    pub fn report(&mut self, worker: usize, link: u64, presence: Presence) {
        if self.0[worker].link == link {
            self.0[worker].presence = presence;
        }
    }

    pub fn complete(&mut self, worker: usize) {
        self.0[worker].completed = true;
    }

    pub fn has_completed(&self, worker: usize) -> bool {
        self.0[worker].completed
    }

    pub fn is_here(&self, worker: usize) -> bool {
        self.0[worker].is_here()
    }

    pub fn is_deserted(&self) -> bool {
        !self.active().any(|worker| self.is_here(worker))
    }

    pub fn is_lost(&self, worker: usize) -> bool {
        matches!(self.0[worker].presence, Presence::Exited | Presence::Frozen)
    }

    pub fn all_completed(&self) -> bool {
        self.active().next().is_none()
    }

    /// The workers that have not completed.
    pub fn active(&self) -> impl Iterator<Item = usize> {
        (0..self.len()).filter(|worker| !self.has_completed(*worker))
    }

    /// An error that blames those of `workers` that have vanished, if any has.
    pub fn loss(&self, workers: &[usize]) -> Option<Error> {
        let presence = |worker: &usize| self.0[*worker].presence;
        let lost: Vec<_> = workers.iter().copied().filter(|it| self.is_lost(*it)).collect();
        let (kind, fate) = match presence(lost.first()?) {
            Presence::Frozen => (ErrorKind::Frozen, "fell silent"),
            _ => (ErrorKind::Exited, "went away"),
        };
        let text = format!("{} {fate} without completing", self.names(&lost));
        Some(Error::new(kind, text).blaming(lost))
    }

    pub fn names(&self, workers: &[usize]) -> String {
        listed(workers.iter().map(|worker| {
            let whereabouts = self.0[*worker].whereabouts.as_deref();
            format!("worker {worker} ({})", whereabouts.unwrap_or("never connected"))
        }))
    }
}

impl Place {
    fn is_here(&self) -> bool {
        matches!(self.presence, Presence::Connected | Presence::Lapsed)
    }
}
