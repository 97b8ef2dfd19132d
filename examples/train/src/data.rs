//! The examples to learn from. Every rank holds all of them, and takes its share of each batch.

use crate::table;
use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use std::{collections::HashMap, f32::consts::TAU, fs, path::Path};

/// More than this is a column of measurements or ids, mistaken for one of classes.
const MOST_CLASSES: usize = 1000;

pub struct Data {
    /// One row after another.
    features: Vec<f32>,
    labels: Vec<u32>,
    pub width: usize,
    pub classes: usize,
}

impl Data {
    /// Three noisy arms of a spiral, which no straight line separates.
    pub fn spiral() -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let labels: Vec<u32> = (0..3072).map(|index| index % 3).collect();
        let point = |&arm: &u32| {
            let radius = 0.1 + 1.9 * random.f32();
            let angle = 2.0 * radius + TAU * (arm as f32 + 0.7 * random.f32()) / 3.0;
            [radius * angle.cos(), radius * angle.sin()]
        };
        Self { features: labels.iter().flat_map(point).collect(), labels, width: 2, classes: 3 }
    }

    /// Numbers, then a class in the last column. Each column is scaled to mean 0 and variance 1.
    pub fn read(path: &Path, skip: Option<usize>) -> Result<Self> {
        let rows = table::read(&fs::read(path)?, skip, true)?;
        let mut classes = HashMap::new();
        let mut labels = Vec::new();
        for row in &rows {
            let label = row.label.as_ref().context("a row has no class")?.to_lowercase();
            let (label, next) =
                (label.parse().map_or(label, |n: f64| n.to_string()), classes.len());
            labels.push(*classes.entry(label).or_insert(next as u32));
        }
        let (classes, width, count) = (classes.len(), rows[0].values.len(), rows.len() as f64);
        ensure!(
            (2..=MOST_CLASSES).contains(&classes),
            "its last column must hold 2 to {MOST_CLASSES} classes, but holds {classes}"
        );

        let mut features = vec![0.0; rows.len() * width];
        for column in 0..width {
            let values = || rows.iter().map(|row| row.values[column]);
            let mean = values().sum::<f64>() / count;
            let spread = (values().map(|value| (value - mean).powi(2)).sum::<f64>() / count).sqrt();
            ensure!(spread.is_finite(), "column {} is too large to square", column + 1);
            let varies = values().any(|value| value != rows[0].values[column]) && spread > 0.0;
            for (row, value) in values().enumerate().filter(|_| varies) {
                features[row * width + column] = ((value - mean) / spread) as f32;
            }
        }
        Ok(Self { features, labels, width, classes })
    }

    pub fn rows(&self) -> usize {
        self.labels.len()
    }

    /// The same on ranks that have read the same data.
    pub fn checksum(&self) -> u64 {
        let words = self.features.iter().map(|value| value.to_bits()).chain(self.labels.clone());
        words.fold(0, |sum, word| sum.wrapping_mul(1_000_003).wrapping_add(word.into()))
    }

    /// The features and labels of some rows.
    pub fn select(&self, rows: &[usize]) -> Result<(Tensor, Tensor)> {
        let features = rows.iter().flat_map(|row| &self.features[row * self.width..][..self.width]);
        let features = Tensor::from_iter(features.copied(), &Device::Cpu)?;
        let labels = Tensor::from_iter(rows.iter().map(|&row| self.labels[row]), &Device::Cpu)?;
        Ok((features.reshape((rows.len(), self.width))?, labels))
    }
}
