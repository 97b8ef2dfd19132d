//! Where each slice lies: in the call's buffer, and on a leader while it is worked on. Places and
//! lengths are in elements, unless they are in an [`Area`].

use super::{Buffer, Plan, Spans, window::Area};
use crate::{topology::Topology, types::Format};
use std::ops::Range;

/// A leader has one batch on its way in, one between hosts, and one on its way out.
pub(super) const GENERATIONS: usize = 3;

/// Who has, or gets, which part of the buffer.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Shape<'a> {
    /// Every rank, all of it.
    Whole,
    /// Each rank, its own part.
    Parts(Spans<'a>),
    /// This rank, all of it.
    Root(usize),
}

impl Piece {
    /// Its place in the whole buffer.
    pub fn elements(self) -> Range<usize> {
        self.own..self.own + self.count
    }
}

/// The buffer is cut into batches. A batch has a block for each channel, and a block a slice for each host.
#[derive(Clone, Copy)]
pub(super) struct Layout<'a> {
    topology: &'a Topology,
    shape: Shape<'a>,
    pub length: usize,
    /// The bytes in an element of the buffer.
    pub width: usize,
    pub channels: usize,
    pub batches: usize,
    /// The most elements in a slice, and in one of the plan's pieces.
    slice: usize,
    pub piece: usize,
    /// On a leader, slices are padded to a multiple of this.
    pub granule: usize,
}

impl<'a> Layout<'a> {
    pub fn new(
        topology: &'a Topology,
        plan: Plan,
        shape: Shape<'a>,
        bytes: usize,
        width: usize,
    ) -> Self {
        let (length, granule) = (bytes / width, plan.wire.map_or(1, Format::granule));
        let share = match shape {
            Shape::Whole => length.div_ceil(plan.channels * topology.hosts.len()),
            Shape::Parts(spans) => spans.longest() / width,
            Shape::Root(_) => length,
        };
        let slice = even(share, plan.block / width, granule);
        let piece = (plan.piece / width).max(1).next_multiple_of(granule);
        let (channels, batches) = (plan.channels, share.div_ceil(slice).max(1));
        Self { topology, shape, length, width, channels, batches, slice, piece, granule }
    }

    /// The rank that runs `channel` on `host`. A host with few ranks gives each several channels.
    pub fn leader(&self, host: usize, channel: usize) -> usize {
        let position = match self.shape {
            Shape::Root(root) => self.topology.positions[root].1,
            _ => channel,
        };
        let ranks = &self.topology.hosts[host];
        ranks[position % ranks.len()]
    }

    /// The channels that this rank leads.
    pub fn led(self) -> impl Iterator<Item = usize> {
        let (home, me) = (self.topology.home(), self.topology.all.me);
        (0..self.channels).filter(move |&channel| self.leader(home, channel) == me)
    }

    /// The slice of a block that `host` owns.
    pub fn slice(&self, batch: usize, channel: usize, host: usize) -> Range<usize> {
        let hosts = &self.topology.hosts;
        let (part, index) = match self.shape {
            Shape::Whole => {
                (0..self.length, (batch * self.channels + channel) * hosts.len() + host)
            }
            Shape::Parts(spans) => {
                let part = hosts[host].get(channel).map_or(0..0, |&rank| spans.of(rank));
                (part.start / self.width..part.end / self.width, batch)
            }
            Shape::Root(root) if self.topology.positions[root].0 == host => (0..self.length, batch),
            Shape::Root(_) => (0..0, batch),
        };
        super::block(&part, self.slice, index)
    }

    /// Whether the slices of neighbouring hosts are neighbours in the buffer.
    pub fn is_contiguous(&self) -> bool {
        matches!(self.shape, Shape::Whole)
    }

    /// The most elements in a block, with its padding.
    pub fn block(&self) -> usize {
        let hosts = self.topology.hosts.len();
        (self.slice * hosts).min(match self.shape {
            Shape::Root(_) => self.slice,
            _ => (self.length + hosts * (self.granule - 1)).next_multiple_of(self.granule),
        })
    }

    /// Sets `starts` to where each slice of a block starts when they are packed, and where the last ends.
    pub fn pack(&self, batch: usize, channel: usize, starts: &mut [usize]) {
        for host in 0..starts.len() - 1 {
            let length = self.slice(batch, channel, host).len().next_multiple_of(self.granule);
            starts[host + 1] = starts[host] + length;
        }
    }

    /// Cuts `run` into equal pieces of about `most` elements or fewer, and takes them so many `together`.
    /// An empty run is one, if `even_empty`.
    pub fn pieces(
        &self,
        run: Piece,
        most: usize,
        together: usize,
        even_empty: bool,
    ) -> impl DoubleEndedIterator<Item = Piece> + use<> {
        let size = together * even(run.count, most, self.granule);
        (0..run.count.div_ceil(size).max(even_empty.into())).map(move |index| {
            let offset = index * size;
            Piece {
                own: run.own + offset,
                packed: run.packed + offset,
                count: size.min(run.count - offset),
            }
        })
    }
}

/// The size of the fewest equal parts of `length` that are each about `most` or less.
fn even(length: usize, most: usize, granule: usize) -> usize {
    length.div_ceil(length.div_ceil(most.max(1)).max(1)).max(1).next_multiple_of(granule)
}

/// Some elements of a block.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Piece {
    /// Where they start in the call's buffer, and in the packed block.
    pub own: usize,
    pub packed: usize,
    pub count: usize,
}

/// Where a leader keeps its blocks, in one format.
#[derive(Debug, Clone, Copy)]
pub(super) struct Store {
    pub format: Format,
    /// Its first byte in the scratch and the bytes for one block, unless it is the output itself.
    pub scratch: Option<(usize, usize)>,
}

impl Store {
    /// `block` counts those that the leader keeps at once.
    pub fn area(self, block: usize, piece: Piece) -> Area {
        let (buffer, start) = match self.scratch {
            Some((first, stride)) => {
                (Buffer::Scratch, first + block * stride + self.format.bytes(piece.packed))
            }
            None => (Buffer::Output, self.format.bytes(piece.own)),
        };
        Area(buffer, start..start + self.format.bytes(piece.count))
    }
}
