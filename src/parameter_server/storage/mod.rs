//! One server's values of one table, and how a step's pushes change them.

mod rows;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};

pub(super) use rows::{Arena, Reservation, Row, Rows};

use super::arrays;
use super::declaration::{Combine, Shape, Spec};
use super::rule::Rule;
use crate::Result;
use crate::reduce::{Op, Scalar, kernel};

/// Dense values are combined and updated this many at a time, while they are in the cache.
const BLOCK: usize = 2048;

/// A push that a server has accepted.
pub(super) struct Push {
    pub weight: f32,
    /// The rows that `values` is for. Empty for a dense table.
    pub rows: Reservation,
    pub values: Vec<f32>,
}

/// A run of a dense table. Replies and checkpoints share the vectors; a write copies them only if
/// one of those is still under way.
#[derive(Clone)]
pub(super) struct Run {
    pub start: usize,
    pub values: Arc<Vec<f32>>,
    pub state: Arc<Vec<f32>>,
}

pub(super) enum Storage {
    Dense(Run),
    Sparse(Rows),
}

/// The contents of a [`Storage`] at one moment.
pub(super) enum Snapshot {
    Dense(Run),
    Sparse(Arena),
}

impl Snapshot {
    /// The first element of a dense slice.
    pub fn start(&self) -> usize {
        match self {
            Self::Dense(run) => run.start,
            Self::Sparse(_) => 0,
        }
    }

    /// Elements of a dense slice, or rows of a sparse one.
    pub fn count(&self) -> usize {
        match self {
            Self::Dense(run) => run.values.len(),
            Self::Sparse(arena) => arena.len(),
        }
    }
}

impl Storage {
    /// The part `range` of a new table. A dense one starts from `given`, if the spec says so.
    pub fn new(
        spec: &Spec,
        range: Range<usize>,
        state_per_value: usize,
        max_rows: usize,
        given: Option<Vec<f32>>,
    ) -> Result<Self> {
        Ok(match spec.shape {
            Shape::Sparse { width } => {
                Self::Sparse(Rows::new(width, state_per_value, spec.initial, max_rows))
            }
            Shape::Dense { .. } => Self::Dense(Run {
                start: range.start,
                state: Arc::new(arrays::zeroed_huge(range.len() * state_per_value)?),
                values: Arc::new(given.map_or_else(|| spec.initial.elements(range), Ok)?),
            }),
        })
    }

    pub fn snapshot(&self) -> Snapshot {
        match self {
            Self::Dense(run) => Snapshot::Dense(run.clone()),
            Self::Sparse(rows) => Snapshot::Sparse(rows.arena().clone()),
        }
    }

    /// Does all that can fail of a step, and changes no value. It may be repeated.
    pub fn prepare(&mut self, pushes: &mut [Push]) -> Result<()> {
        match self {
            Self::Dense(run) => {
                [&mut run.values, &mut run.state].into_iter().try_for_each(arrays::unshare)
            }
            Self::Sparse(rows) => {
                pushes.iter_mut().try_for_each(|push| rows.redeem(&mut push.rows))
            }
        }
    }

    /// Combines prepared `pushes` in the order given, and updates each value once. Their values
    /// are used as scratch space. A mean of no weight changes nothing.
    pub fn step(&mut self, spec: &Spec, rule: &dyn Rule, pushes: &mut [Push]) {
        let weight: f32 = pushes.iter().map(|push| push.weight).sum();
        let divisor = if spec.combine == Combine::Sum { 1.0 } else { weight };
        if divisor == 0.0 {
            return;
        }
        let step = Step { rule, settings: spec.update.settings(), combine: spec.combine, divisor };
        match self {
            Self::Dense(run) => step.dense(run, pushes),
            Self::Sparse(rows) => step.sparse(rows, pushes),
        }
    }
}

struct Step<'a> {
    rule: &'a dyn Rule,
    settings: &'a [f32],
    combine: Combine,
    divisor: f32,
}

impl Step<'_> {
    fn dense(&self, run: &mut Run, pushes: &mut [Push]) {
        let Some((first, others)) = pushes.split_first_mut() else { return };
        let (values, state) = (Arc::make_mut(&mut run.values), Arc::make_mut(&mut run.state));
        let state_per_value = self.rule.state_per_value();
        for start in (0..values.len()).step_by(BLOCK) {
            let end = values.len().min(start + BLOCK);
            let total = self.weighed(&mut first.values[start..end], first.weight);
            for push in &mut *others {
                add(total, self.weighed(&mut push.values[start..end], push.weight));
            }
            divide(total, self.divisor);
            let state = &mut state[start * state_per_value..end * state_per_value];
            self.rule.apply(self.settings, &mut values[start..end], state, total);
        }
    }

    fn sparse(&self, rows: &mut Rows, pushes: &mut [Push]) {
        let width = rows.width();
        // Merging gathers each row's mentions, in the order of the pushes and then of their ids.
        let mention = |pushes: &[Push], index: usize, nth: usize| {
            pushes[index].rows.mentions.get(nth).map(|&(row, at)| Reverse((row, index, nth, at)))
        };
        let mut next: BinaryHeap<_> =
            (0..pushes.len()).filter_map(|index| mention(pushes, index, 0)).collect();

        let mut total = vec![0.0; width];
        while let Some(&Reverse((row, ..))) = next.peek() {
            total.fill(0.0);
            let mut weight = 0.0;
            while let Some(&Reverse((_, index, nth, at))) = next.peek().filter(|it| it.0.0 == row) {
                next.pop();
                next.extend(mention(pushes, index, nth + 1));
                let push = &mut pushes[index];
                let values = &mut push.values[at as usize * width..][..width];
                add(&mut total, self.weighed(values, push.weight));
                // Where this matters, a worker has added up each pusher's repeats already.
                weight += push.weight;
            }
            // A row left out of a push has a gradient of zero there, but no value to average.
            let divisor = if self.combine == Combine::WeightedMean { weight } else { self.divisor };
            if divisor > 0.0 {
                divide(&mut total, divisor);
                let (values, state) = rows.row_mut(row);
                self.rule.apply(self.settings, values, state, &total);
            }
        }
    }

    fn weighed<'v>(&self, values: &'v mut [f32], weight: f32) -> &'v mut [f32] {
        if self.combine == Combine::WeightedMean {
            values.iter_mut().for_each(|value| *value *= weight);
        }
        values
    }
}

pub(super) fn add(total: &mut [f32], values: &[f32]) {
    let sum = kernel(Scalar::F32, Op::Sum).expect("f32 has a sum");
    sum.fold(cast_slice_mut(total), 2, &|at| (at == 1).then(|| cast_slice(values)), 1);
}

pub(super) fn divide(values: &mut [f32], divisor: f32) {
    if divisor != 1.0 {
        values.iter_mut().for_each(|value| *value /= divisor);
    }
}
