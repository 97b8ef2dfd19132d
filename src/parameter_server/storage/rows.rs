//! The rows of a sparse table on one server: flat arenas, and an index of eight bytes a slot.

use std::sync::{Arc, Weak};

use bytemuck::{cast_slice, cast_slice_mut};

use crate::Result;
use crate::parameter_server::declaration::Initial;
use crate::parameter_server::placement::mix;
use crate::parameter_server::{arrays, invalid};

/// About a mebibyte: what a write must copy while a checkpoint shares the arena.
const CHUNK_WORDS: usize = 1 << 18;
const ID_WORDS: usize = 2;
/// Look-ups whose cache misses overlap.
const BATCH: usize = 128;
/// In place of the number of a row that has not been made.
const MISSING: u32 = u32::MAX;

/// Rows in the order of their making, each stored as its id, its values and its state.
///
/// A clone shares the chunks, and so is a cheap snapshot.
#[derive(Clone)]
pub(in crate::parameter_server) struct Arena {
    chunks: Vec<Arc<Vec<u32>>>,
    len: usize,
    width: usize,
    stride: usize,
    /// A chunk holds `1 << shift` rows.
    shift: u32,
}

/// A row, as its arena holds it.
pub(in crate::parameter_server) struct Row<'a> {
    pub id: u64,
    pub values: &'a [f32],
    pub state: &'a [f32],
}

impl Arena {
    fn new(width: usize, state_per_value: usize) -> Self {
        let stride = ID_WORDS + width * (1 + state_per_value);
        let shift = (CHUNK_WORDS / stride).max(1).ilog2();
        Self { chunks: Vec::new(), len: 0, width, stride, shift }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn iter(&self) -> impl Iterator<Item = Row<'_>> {
        (0..self.len as u32).map(|number| self.row(number))
    }

    fn place(&self, number: u32) -> (usize, usize) {
        ((number >> self.shift) as usize, (number & ((1 << self.shift) - 1)) as usize * self.stride)
    }

    fn row(&self, number: u32) -> Row<'_> {
        let (chunk, start) = self.place(number);
        let words = &self.chunks[chunk][start..start + self.stride];
        let (values, state) = cast_slice(&words[ID_WORDS..]).split_at(self.width);
        Row { id: u64::from(words[0]) | u64::from(words[1]) << 32, values, state }
    }

    fn row_mut(&mut self, number: u32) -> (&mut [f32], &mut [f32]) {
        let (chunk, start) = self.place(number);
        let words = &mut Arc::make_mut(&mut self.chunks[chunk])[start..start + self.stride];
        cast_slice_mut(&mut words[ID_WORDS..]).split_at_mut(self.width)
    }

    /// Lets the row with this number be written or appended with no allocation.
    fn unshare(&mut self, number: u32) -> Result<()> {
        let (chunk, _) = self.place(number);
        self.chunks.get_mut(chunk).map_or(Ok(()), arrays::unshare)
    }

    fn append_zeros(&mut self, id: u64, spare: &mut Vec<Vec<u32>>) -> u32 {
        let number = self.len as u32;
        let (chunk, start) = self.place(number);
        if chunk == self.chunks.len() {
            self.chunks.push(Arc::new(spare.pop().expect("room was made for the row")));
        }
        let words = Arc::make_mut(&mut self.chunks[chunk]);
        words.extend([id as u32, (id >> 32) as u32]);
        words.resize(start + self.stride, 0);
        self.len += 1;
        number
    }
}

/// The rows of a push. While this lives, there is room for those that have not been made.
#[derive(Default)]
pub(in crate::parameter_server) struct Reservation {
    /// Each id's row and its place in the push, in that order once [redeemed](Rows::redeem).
    pub mentions: Vec<(u32, u32)>,
    /// The ids that have no row, each with its place.
    missing: Vec<(u64, u32)>,
    /// The same ids, each once.
    new: Option<Arc<Vec<u64>>>,
}

/// An arena, and the index that finds rows in it.
///
/// The index probes linearly and is at most three quarters full. A slot is zero, or the high half
/// of an id's hash above the row's number plus one. A general hash map would either repeat the ids
/// or hide the probe, which [`Rows::find_batch`] splits up so as to wait for memory less.
pub(in crate::parameter_server) struct Rows {
    arena: Arena,
    slots: Vec<u64>,
    /// Keeps the index's hash apart from the one that chose this server.
    salt: u64,
    initial: Initial,
    limit: usize,
    /// The new ids of reservations. They fit the limit, the index, and the arena with `spare`.
    reserved: Vec<Weak<Vec<u64>>>,
    spare: Vec<Vec<u32>>,
}

impl Rows {
    pub fn new(width: usize, state_per_value: usize, initial: Initial, limit: usize) -> Self {
        let arena = Arena::new(width, state_per_value);
        let limit = limit.min(u32::MAX as usize);
        let (reserved, spare) = Default::default();
        Self { arena, slots: vec![0; 16], salt: fastrand::u64(..), initial, limit, reserved, spare }
    }

    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    pub fn width(&self) -> usize {
        self.arena.width
    }

    /// The values and the state of the row with this number.
    pub fn row_mut(&mut self, number: u32) -> (&mut [f32], &mut [f32]) {
        self.arena.row_mut(number)
    }

    /// Finds the rows `ids`, and keeps room for those that are missing, but makes none.
    pub fn reserve(&mut self, ids: &[u64]) -> Result<Reservation> {
        let mut mentions = arrays::with_capacity(ids.len())?;
        let missing = self.look_up(ids, |number, at| mentions.push((number, at)))?;
        let new = self.make_room(&missing)?;
        let new = (!new.is_empty()).then(|| Arc::new(new));
        self.reserved.extend(new.as_ref().map(Arc::downgrade));
        Ok(Reservation { mentions, missing, new })
    }

    /// Makes the missing rows, and readies all for writing. It fails only for lack of memory to
    /// copy what a snapshot shares, and may then be repeated.
    pub fn redeem(&mut self, reservation: &mut Reservation) -> Result<()> {
        if reservation.new.is_some() {
            self.arena.unshare(self.arena.len as u32)?;
            for (id, at) in std::mem::take(&mut reservation.missing) {
                reservation.mentions[at as usize].0 = self.find_or_make(id);
            }
            reservation.new = None;
        }
        reservation.mentions.sort_unstable();
        reservation.mentions.iter().try_for_each(|(number, _)| self.arena.unshare(*number))
    }

    /// The numbers of the rows `ids`. If there is no room for them all, none is made.
    pub fn numbers(&mut self, ids: &[u64]) -> Result<Vec<u32>> {
        let (mut numbers, mut reservation) = (arrays::zeroed(ids.len())?, self.reserve(ids)?);
        self.redeem(&mut reservation)?;
        reservation.mentions.iter().for_each(|(number, at)| numbers[*at as usize] = *number);
        Ok(numbers)
    }

    /// Copies the values of the rows `ids` to `output`. If there is no room for them all, none is
    /// made.
    pub fn read(&mut self, ids: &[u64], output: &mut [f32]) -> Result<()> {
        let mut copy = |arena: &Arena, number, at: u32| {
            let values = arena.row(number).values;
            output[at as usize * arena.width..][..arena.width].copy_from_slice(values);
        };
        let missing = self.look_up(ids, |number, at| {
            if number != MISSING {
                copy(&self.arena, number, at);
            }
        })?;
        if !self.make_room(&missing)?.is_empty() {
            self.arena.unshare(self.arena.len as u32)?;
        }
        for (id, at) in missing {
            let number = self.find_or_make(id);
            copy(&self.arena, number, at);
        }
        Ok(())
    }

    /// Gives `each` the number and the place of every id, and returns those with no row.
    fn look_up(&self, ids: &[u64], mut each: impl FnMut(u32, u32)) -> Result<Vec<(u64, u32)>> {
        let (mut missing, mut numbers, mut at) = (Vec::new(), [0; BATCH], 0);
        for ids in ids.chunks(BATCH) {
            self.find_batch(ids, &mut numbers[..ids.len()]);
            for (id, number) in ids.iter().zip(numbers) {
                each(number, at);
                if number == MISSING {
                    arrays::extend(&mut missing, &[(*id, at)])?;
                }
                at += 1;
            }
        }
        Ok(missing)
    }

    /// Makes room for the `missing` rows beside all that are reserved, and returns their ids.
    fn make_room(&mut self, missing: &[(u64, u32)]) -> Result<Vec<u64>> {
        let mut new = arrays::with_capacity(missing.len())?;
        if missing.is_empty() {
            return Ok(new);
        }
        new.extend(missing.iter().map(|(id, _)| *id));
        new.sort_unstable();
        new.dedup();
        self.reserved.retain(|ids| ids.strong_count() > 0);
        let reserved: Vec<_> = self.reserved.iter().filter_map(Weak::upgrade).collect();
        let mut more = new.len() + reserved.iter().map(|ids| ids.len()).sum::<usize>();
        if more > self.limit - self.arena.len {
            // That counted a row once for each push that wants it, even if it has been made since.
            let mut all = arrays::with_capacity(more)?;
            let wanted = reserved.iter().flat_map(|ids| ids.iter()).chain(&new).copied();
            all.extend(wanted.filter(|id| self.find(*id).is_none()));
            all.sort_unstable();
            all.dedup();
            more = all.len();
        }
        if more > self.limit - self.arena.len {
            return Err(invalid(format!(
                "{} new rows would pass the limit of {} rows of a table on one server (max_rows)",
                new.len(),
                self.limit
            )));
        }
        self.allocate(self.arena.len + more)?;
        Ok(new)
    }

    /// Gets all the memory that this many rows take, or none of it.
    fn allocate(&mut self, rows: usize) -> Result<()> {
        let Arena { stride, shift, ref chunks, .. } = self.arena;
        let needed = rows.div_ceil(1 << shift) - chunks.len();
        self.spare.truncate(needed);
        let more = (self.spare.len()..needed).map(|_| arrays::with_capacity(stride << shift));
        let more = more.collect::<Result<Vec<_>>>()?;
        if rows > self.slots.len() / 4 * 3 {
            // Rebuilding from the arena lets the old index go before the new one's pages are
            // touched, which keeps the peak down.
            self.slots = arrays::zeroed((rows.div_ceil(3) * 4).next_power_of_two())?;
            for number in 0..self.arena.len as u32 {
                self.index(self.arena.row(number).id, number);
            }
        }
        self.spare.extend(more);
        Ok(())
    }

    /// Random rows miss the cache twice each: in the index, then in the arena. The first and third
    /// loops have no branch that depends on what they load, so a whole batch's misses overlap.
    fn find_batch(&self, ids: &[u64], numbers: &mut [u32]) {
        let mask = self.slots.len() - 1;
        let touched = ids.iter().map(|id| self.slots[self.hash(*id) as usize & mask]);
        std::hint::black_box(touched.fold(0, |all, slot| all ^ slot));

        for (id, number) in ids.iter().zip(&mut *numbers) {
            *number = self.candidates(*id).next().unwrap_or(MISSING);
        }

        let found = numbers.iter().filter(|number| **number != MISSING);
        let touched = found.map(|number| self.arena.row(*number));
        let ends = |row: Row| row.id ^ u64::from(row.values[row.values.len() - 1].to_bits());
        std::hint::black_box(touched.fold(0, |all, row| all ^ ends(row)));

        for (id, number) in ids.iter().zip(numbers) {
            if *number != MISSING && self.arena.row(*number).id != *id {
                *number = self.find(*id).unwrap_or(MISSING);
            }
        }
    }

    fn hash(&self, id: u64) -> u64 {
        mix(id ^ self.salt)
    }

    /// The rows whose hash begins like that of `id`.
    fn candidates(&self, id: u64) -> impl Iterator<Item = u32> {
        let (hash, mask) = (self.hash(id), self.slots.len() - 1);
        (hash as usize & mask..)
            .map(move |position| self.slots[position & mask])
            .take_while(|slot| *slot != 0)
            .filter(move |slot| slot >> 32 == hash >> 32)
            .map(|slot| slot as u32 - 1)
    }

    fn find(&self, id: u64) -> Option<u32> {
        self.candidates(id).find(|number| self.arena.row(*number).id == id)
    }

    /// There must be room for the row.
    fn find_or_make(&mut self, id: u64) -> u32 {
        self.find(id).unwrap_or_else(|| {
            let number = self.arena.append_zeros(id, &mut self.spare);
            self.initial.fill_row(id, self.arena.row_mut(number).0);
            self.index(id, number);
            number
        })
    }

    fn index(&mut self, id: u64, number: u32) {
        let (hash, mask) = (self.hash(id), self.slots.len() - 1);
        let mut position = hash as usize & mask;
        while self.slots[position] != 0 {
            position = (position + 1) & mask;
        }
        self.slots[position] = hash >> 32 << 32 | u64::from(number + 1);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn rows_behave_like_a_map_through_growth_and_repeats() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut rows = Rows::new(3, 1, Initial::Constant(0.5), usize::MAX);
        let mut model = HashMap::new();
        for _ in 0..300 {
            let ids: Vec<_> =
                (0..random.usize(..700)).map(|_| random.u64(..60_000) << 40).collect();
            let mut read = vec![0.0; ids.len() * 3];
            rows.read(&ids, &mut read).unwrap();
            let expected = ids.iter().flat_map(|id| [0.5, *model.entry(*id).or_insert(0.5), 0.5]);
            assert_eq!(read, expected.collect::<Vec<f32>>());
            for (id, number) in ids.iter().zip(rows.numbers(&ids).unwrap()) {
                rows.row_mut(number).0[1] += 1.0;
                *model.get_mut(id).unwrap() += 1.0;
            }
        }
        assert_eq!(rows.arena().len(), model.len());
    }

    #[test]
    fn ids_that_share_a_slot_and_a_tag_stay_apart() {
        let mut rows = Rows::new(1, 0, Initial::Constant(0.0), usize::MAX);
        let mut seen = HashMap::new();
        rows.salt = 0;
        let alike = |id| seen.insert(mix(id) & 0xFFFF_FFFF_0000_000F, id).map(|other| [other, id]);
        let [first, second] = (0..).find_map(alike).unwrap();
        assert_eq!(rows.numbers(&[first]).unwrap(), [0]);
        assert_eq!(rows.numbers(&[second, first, second]).unwrap(), [1, 0, 1]);
    }

    #[test]
    fn reservations_count_a_row_once_and_hold_its_room_until_they_go() {
        let mut rows = Rows::new(1, 0, Initial::Constant(0.0), 3);
        let (mut first, second) =
            (rows.reserve(&[1, 2, 1]).unwrap(), rows.reserve(&[2, 3]).unwrap());
        assert!(rows.reserve(&[4]).is_err() && rows.read(&[4], &mut [0.0]).is_err());
        rows.read(&[2], &mut [0.0]).unwrap();
        drop(second);
        rows.read(&[4], &mut [0.0]).unwrap();
        rows.redeem(&mut first).unwrap();
        assert_eq!(first.mentions, [(0, 1), (2, 0), (2, 2)]);
    }

    #[test]
    fn a_snapshot_keeps_the_values_of_its_moment() {
        let mut rows = Rows::new(1, 0, Initial::Constant(1.0), usize::MAX);
        rows.numbers(&[7]).unwrap();
        let snapshot = rows.arena().clone();
        rows.row_mut(0).0[0] = 2.0;
        rows.numbers(&[8]).unwrap();
        let kept: Vec<_> = snapshot.iter().map(|row| (row.id, row.values[0])).collect();
        assert_eq!(kept, [(7, 1.0)]);
    }

    #[test]
    fn a_row_of_sixteen_values_never_takes_more_than_one_and_a_half_times_its_bytes() {
        let mut rows = Rows::new(16, 0, Initial::Constant(0.0), usize::MAX);
        for id in 0..100_000 {
            rows.numbers(&[id]).unwrap();
            let words: usize = rows.arena.chunks.iter().map(|chunk| chunk.len()).sum();
            assert!(id < 16 || words * 4 + rows.slots.len() * 8 <= rows.arena.len * 96);
        }
    }
}
