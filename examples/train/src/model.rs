//! A multi-layer perceptron whose backward pass goes one layer at a time, so that each layer's
//! gradients can travel while the next are computed.

use anyhow::Result;
use candle_core::{Device, Tensor, Var};

/// Each layer is one matrix, whose last row is its bias. So one call averages both.
#[derive(Clone)]
pub struct Model(Vec<Tensor>);

impl Model {
    pub fn random(widths: &[usize], random: &mut fastrand::Rng) -> Result<Self> {
        let layer = |pair: &[usize]| {
            let (inputs, outputs) = (pair[0], pair[1]);
            let bound = (3.0 / inputs as f32).sqrt();
            let values = (0..(inputs + 1) * outputs).map(|_| bound * (2.0 * random.f32() - 1.0));
            Ok(Tensor::from_iter(values, &Device::Cpu)?.reshape((inputs + 1, outputs))?)
        };
        widths.windows(2).map(layer).collect::<Result<_>>().map(Self)
    }

    /// Each layer's values.
    pub fn values(&self) -> Result<Vec<Vec<f32>>> {
        self.0.iter().map(|layer| Ok(layer.flatten_all()?.to_vec1()?)).collect()
    }

    pub fn set(&mut self, layer: usize, values: Vec<f32>) -> Result<()> {
        self.0[layer] = Tensor::from_vec(values, self.0[layer].shape(), &Device::Cpu)?;
        Ok(())
    }

    pub fn descend(&mut self, layer: usize, gradient: Vec<f32>, rate: f64) -> Result<()> {
        let gradient = Tensor::from_vec(gradient, self.0[layer].shape(), &Device::Cpu)?;
        self.0[layer] = (&self.0[layer] - (gradient * rate)?)?;
        Ok(())
    }

    /// Gives `ready` each layer's gradient of the summed loss, from the last layer to the first.
    /// Returns that loss, and how many rows were classified rightly.
    pub fn backward(
        &self,
        features: &Tensor,
        labels: &Tensor,
        mut ready: impl FnMut(usize, Vec<f32>) -> Result<()>,
    ) -> Result<[f64; 2]> {
        // A rank with no rows must still take part in every call.
        if labels.elem_count() == 0 {
            for (index, layer) in self.0.iter().enumerate().rev() {
                ready(index, vec![0.0; layer.elem_count()])?;
            }
            return Ok([0.0; 2]);
        }

        // A fresh variable at each layer's input cuts the graph there.
        let (mut stages, mut output) = (Vec::new(), features.clone());
        for (index, layer) in self.0.iter().enumerate() {
            let (input, layer) = (Var::from_tensor(&output.detach())?, Var::from_tensor(layer)?);
            let inputs = input.dim(1)?;
            output =
                input.matmul(&layer.narrow(0, 0, inputs)?)?.broadcast_add(&layer.get(inputs)?)?;
            if index + 1 < self.0.len() {
                output = output.tanh()?;
            }
            stages.push((input, layer, output.clone()));
        }
        let chosen = output.gather(&labels.unsqueeze(1)?, 1)?.squeeze(1)?;
        let loss = (output.log_sum_exp(1)? - chosen)?.sum_all()?;
        let right = output.argmax(1)?.eq(labels)?.to_vec1::<u8>()?;

        let mut upstream: Option<Tensor> = None;
        for (index, (input, layer, output)) in stages.iter().enumerate().rev() {
            let mut gradients = match upstream {
                None => loss.backward()?,
                Some(upstream) => (output * upstream)?.sum_all()?.backward()?,
            };
            let gradient = gradients.remove(layer).expect("the loss depends on every layer");
            ready(index, gradient.flatten_all()?.to_vec1()?)?;
            upstream = gradients.remove(input);
        }
        Ok([loss.to_scalar::<f32>()?.into(), right.into_iter().map(f64::from).sum()])
    }
}
