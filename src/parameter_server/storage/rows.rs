//! The rows of a sparse table on one server: flat arenas, and an index of eight bytes a slot.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::Result;
use crate::parameter_server::declaration::Initial;
use crate::parameter_server::invalid;
use crate::parameter_server::placement::mix;

/// About a mebibyte: what a write must copy while a checkpoint shares the arena.
const CHUNK_WORDS: usize = 1 << 18;
const ID_WORDS: usize = 2;
/// Look-ups whose cache misses overlap.
const BATCH: usize = 128;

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

    fn append_zeros(&mut self, id: u64) -> u32 {
        let number = self.len as u32;
        let (chunk, start) = self.place(number);
        if chunk == self.chunks.len() {
            self.chunks.push(Arc::new(Vec::with_capacity(self.stride << self.shift)));
        }
        let words = Arc::make_mut(&mut self.chunks[chunk]);
        words.extend([id as u32, (id >> 32) as u32]);
        words.resize(start + self.stride, 0);
        self.len += 1;
        number
    }
}

/// An arena, and the index that finds rows in it.
///
/// The index probes linearly and is at most three quarters full. A slot is zero, or the high half
/// of an id's hash above the row's number plus one. A general hash map would either repeat the ids
/// or hide the probe, which [`Rows::find_or_make`] splits up so as to wait for memory less.
pub(in crate::parameter_server) struct Rows {
    arena: Arena,
    slots: Vec<u64>,
    /// Keeps the index's hash apart from the one that chose this server.
    salt: u64,
    initial: Initial,
    limit: usize,
}

impl Rows {
    pub fn new(width: usize, state_per_value: usize, initial: Initial, limit: usize) -> Self {
        let arena = Arena::new(width, state_per_value);
        let limit = limit.min(u32::MAX as usize);
        Self { arena, slots: vec![0; 16], salt: fastrand::u64(..), initial, limit }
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

    /// The numbers of the rows `ids`. Past the limit, no row is made at all.
    pub fn numbers(&mut self, ids: &[u64]) -> Result<Vec<u32>> {
        self.check_room(ids)?;
        let mut numbers = vec![0; ids.len()];
        for (ids, numbers) in ids.chunks(BATCH).zip(numbers.chunks_mut(BATCH)) {
            self.find_or_make(ids, numbers);
        }
        Ok(numbers)
    }

    /// Copies the values of the rows `ids` to `output`. Past the limit, no row is made at all.
    pub fn read(&mut self, ids: &[u64], output: &mut [f32]) -> Result<()> {
        self.check_room(ids)?;
        let width = self.width();
        let mut numbers = [0; BATCH];
        for (ids, output) in ids.chunks(BATCH).zip(output.chunks_mut(BATCH * width)) {
            self.find_or_make(ids, &mut numbers[..ids.len()]);
            for (number, output) in numbers.iter().zip(output.chunks_exact_mut(width)) {
                output.copy_from_slice(self.arena.row(*number).values);
            }
        }
        Ok(())
    }

    fn check_room(&self, ids: &[u64]) -> Result<()> {
        let room = self.limit - self.arena.len;
        if ids.len() <= room {
            return Ok(());
        }
        let mut new: Vec<_> = ids.iter().filter(|id| self.find(**id).is_none()).collect();
        new.sort_unstable();
        new.dedup();
        if new.len() <= room {
            return Ok(());
        }
        Err(invalid(format!(
            "{} new rows would pass the limit of {} rows of a table on one server (max_rows)",
            new.len(),
            self.limit
        )))
    }

    /// Random rows miss the cache twice each: in the index, then in the arena. The first and third
    /// loops have no branch that depends on what they load, so a whole batch's misses overlap.
    fn find_or_make(&mut self, ids: &[u64], numbers: &mut [u32]) {
        let mask = self.slots.len() - 1;
        let touched = ids.iter().map(|id| self.slots[self.hash(*id) as usize & mask]);
        std::hint::black_box(touched.fold(0, |all, slot| all ^ slot));

        for (id, number) in ids.iter().zip(&mut *numbers) {
            *number = self.candidates(*id).next().unwrap_or(u32::MAX);
        }

        let found = numbers.iter().filter(|number| **number != u32::MAX);
        let touched = found.map(|number| self.arena.row(*number));
        let ends = |row: Row| row.id ^ u64::from(row.values[row.values.len() - 1].to_bits());
        std::hint::black_box(touched.fold(0, |all, row| all ^ ends(row)));

        for (id, number) in ids.iter().zip(numbers) {
            if *number == u32::MAX || self.arena.row(*number).id != *id {
                *number = self.find(*id).unwrap_or_else(|| self.make(*id));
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

    fn make(&mut self, id: u64) -> u32 {
        if self.arena.len >= self.slots.len() / 4 * 3 {
            self.double_index();
        }
        let number = self.arena.append_zeros(id);
        self.initial.fill_row(id, self.arena.row_mut(number).0);
        self.index(id, number);
        number
    }

    fn double_index(&mut self) {
        // Rebuilding from the arena lets the old index go first, which keeps the peak down.
        let doubled = std::mem::take(&mut self.slots).len() * 2;
        self.slots = vec![0; doubled];
        for number in 0..self.arena.len as u32 {
            self.index(self.arena.row(number).id, number);
        }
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
