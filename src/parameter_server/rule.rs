//! Update rules: how a step's combined pushes change a table's values.

use std::collections::HashMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::declaration::Combine;
use super::invalid;
use crate::Result;

/// How a server changes values, given the combined pushes of a step.
///
/// Register a rule of your own on every server with
/// [`ServerBuilder::rule`](super::ServerBuilder::rule), and choose it for a table with
/// [`Update::custom`].
pub trait Rule: Send + Sync + 'static {
    /// How many numbers of optimiser state the rule keeps for each value: at most 16. They start
    /// at zero and are saved in checkpoints.
    fn state_per_value(&self) -> usize {
        0
    }

    /// Judges the settings that a table was declared with.
    ///
    /// # Errors
    /// The text says what is wrong, and is shown to the worker that declared the table.
    fn check(&self, settings: &[f32]) -> Result<(), String> {
        let _ = settings;
        Ok(())
    }

    /// Updates one row of a sparse table, or some run of a dense table's values.
    ///
    /// `gradient` is as long as `values`. `state` holds the first value's state, then the
    /// second's, and so on. A panic fails the table, and leaves the server running.
    fn apply(&self, settings: &[f32], values: &mut [f32], state: &mut [f32], gradient: &[f32]);
}

/// A choice of [`Rule`] for a table, with its settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Update {
    rule: String,
    settings: Vec<f32>,
}

const SGD: &str = "sgd";
const ADAGRAD: &str = "adagrad";
const ADD: &str = "add";
const WEIGHTED_AVERAGE: &str = "weighted-average";

impl Update {
    /// `value -= rate * gradient`.
    pub fn sgd(rate: f32) -> Self {
        Self::custom(SGD, &[rate])
    }

    /// `state += gradient²`, then `value -= rate * gradient / (√state + 1e-10)`.
    pub fn adagrad(rate: f32) -> Self {
        Self::custom(ADAGRAD, &[rate])
    }

    /// Adds the pushes to the values. By default they are combined with [`Combine::Sum`].
    pub fn add() -> Self {
        Self::custom(ADD, &[])
    }

    /// Replaces the values by the weighted mean of a step's pushes, as federated averaging does.
    /// By default they are combined with [`Combine::WeightedMean`].
    pub fn weighted_average() -> Self {
        Self::custom(WEIGHTED_AVERAGE, &[])
    }

    /// The rule that the servers registered as `rule`, with at most 64 settings.
    pub fn custom(rule: &str, settings: &[f32]) -> Self {
        Self { rule: rule.to_owned(), settings: settings.to_vec() }
    }

    pub(super) fn usual_combine(&self) -> Combine {
        match self.rule.as_str() {
            ADD => Combine::Sum,
            WEIGHTED_AVERAGE => Combine::WeightedMean,
            _ => Combine::Mean,
        }
    }

    pub(super) fn settings(&self) -> &[f32] {
        &self.settings
    }
}

/// The rules that one server knows, by name.
#[derive(Clone)]
pub(super) struct Rules(HashMap<String, Arc<dyn Rule>>);

impl Default for Rules {
    fn default() -> Self {
        let mut rules = Self(HashMap::new());
        rules.register(SGD, Sgd);
        rules.register(ADAGRAD, Adagrad);
        rules.register(ADD, Add);
        rules.register(WEIGHTED_AVERAGE, Replace);
        rules
    }
}

impl Rules {
    pub(super) fn register(&mut self, name: &str, rule: impl Rule) {
        self.0.insert(name.to_owned(), Arc::new(rule));
    }

    /// The rule that `update` names, once it has approved of the settings.
    pub(super) fn find(&self, update: &Update) -> Result<Arc<dyn Rule>> {
        let name = &update.rule;
        let Some(rule) = self.0.get(name) else {
            let mut known: Vec<_> = self.0.keys().collect();
            known.sort();
            return Err(invalid(format!("there is no update rule {name:?}, only {known:?}")));
        };
        if rule.state_per_value() > MAX_STATE_PER_VALUE {
            return Err(invalid(format!(
                "the rule {name:?} keeps more than {MAX_STATE_PER_VALUE} numbers for each value"
            )));
        }
        rule.check(&update.settings).map_err(|why| invalid(format!("the rule {name:?}: {why}")))?;
        Ok(rule.clone())
    }
}

pub(super) const MAX_STATE_PER_VALUE: usize = 16;

fn check_rate(settings: &[f32]) -> Result<(), String> {
    match settings {
        [rate] if *rate >= 0.0 => Ok(()),
        _ => Err(format!("it takes one learning rate of zero or more, not {settings:?}")),
    }
}

struct Sgd;

impl Rule for Sgd {
    fn check(&self, settings: &[f32]) -> Result<(), String> {
        check_rate(settings)
    }

    fn apply(&self, settings: &[f32], values: &mut [f32], _: &mut [f32], gradient: &[f32]) {
        let rate = settings[0];
        values.iter_mut().zip(gradient).for_each(|(value, slope)| *value -= rate * slope);
    }
}

struct Adagrad;

impl Rule for Adagrad {
    fn state_per_value(&self) -> usize {
        1
    }

    fn check(&self, settings: &[f32]) -> Result<(), String> {
        check_rate(settings)
    }

    fn apply(&self, settings: &[f32], values: &mut [f32], state: &mut [f32], gradient: &[f32]) {
        let rate = settings[0];
        for ((value, squares), slope) in values.iter_mut().zip(state).zip(gradient) {
            *squares += slope * slope;
            *value -= rate * slope / (squares.sqrt() + 1e-10);
        }
    }
}

struct Add;

impl Rule for Add {
    fn apply(&self, _: &[f32], values: &mut [f32], _: &mut [f32], gradient: &[f32]) {
        super::storage::add(values, gradient);
    }
}

struct Replace;

impl Rule for Replace {
    fn apply(&self, _: &[f32], values: &mut [f32], _: &mut [f32], gradient: &[f32]) {
        values.copy_from_slice(gradient);
    }
}
