//! The KL divergence, losses and top-1 agreement of two models at one position, for evaluation.
//! They are accumulated one part of the vocabulary at a time, as in an online softmax.

use super::vectors::{Exponentials, dot, exponentiate};

/// The running comparison of two models' predictions of one token.
#[derive(Clone, Copy)]
pub(super) struct Divergence {
    /// The reference's prediction, then the candidate's.
    predictions: [Prediction; 2],
    /// The sum of the logit differences, each weighted by its term in the reference's `sum`.
    gap: f64,
    /// The true next token.
    next: usize,
}

/// One model's running softmax statistics.
#[derive(Clone, Copy)]
struct Prediction {
    argmax: usize,
    largest: f32,
    /// The sum of `exp(logit - largest)`.
    sum: f64,
    next_logit: f32,
}

/// The metrics of one position, once its [`Divergence`] has seen the whole vocabulary.
pub(super) struct Measures {
    /// Each model's negative log-likelihood of the next token.
    pub losses: [f64; 2],
    pub kl: f64,
    pub agrees: bool,
}

impl Divergence {
    pub fn new(next: u32) -> Self {
        let unseen = Prediction { argmax: 0, largest: f32::MIN, sum: 0.0, next_logit: f32::NAN };
        Self { predictions: [unseen; 2], gap: 0.0, next: next as usize }
    }

    /// Adds each model's logits for the token ids from `first` on, and overwrites them.
    pub fn add(&mut self, first: usize, [reference, candidate]: [&mut [f32]; 2]) {
        let gaps: Vec<_> =
            reference.iter().zip(&*candidate).map(|(logit, candidate)| logit - candidate).collect();
        let [earlier, new] = self.predictions[0].add(first, reference, self.next);
        self.gap = earlier * self.gap + new * f64::from(dot(reference, &gaps));
        self.predictions[1].add(first, candidate, self.next);
    }

    pub fn measures(&self) -> Measures {
        let [reference, candidate] = self.predictions;
        Measures {
            losses: self
                .predictions
                .map(|prediction| prediction.log_sum_exp() - f64::from(prediction.next_logit)),
            // Rounding may leave it just under zero.
            kl: (self.gap / reference.sum - (reference.log_sum_exp() - candidate.log_sum_exp()))
                .abs(),
            agrees: reference.argmax == candidate.argmax,
        }
    }
}

impl Prediction {
    /// Exponentiates the logits. Returns the multipliers that make earlier sums, and sums over
    /// these logits, relative to the largest logit so far.
    fn add(&mut self, first: usize, logits: &mut [f32], next: usize) -> [f64; 2] {
        if let Some(&logit) = next.checked_sub(first).and_then(|index| logits.get(index)) {
            self.next_logit = logit;
        }
        let Exponentials { largest, sum } = exponentiate(logits);
        let overall = largest.max(self.largest);
        let [earlier, new] =
            [self.largest, largest].map(|largest| f64::from(largest - overall).exp());
        if largest > self.largest {
            self.argmax = first + logits.iter().position(|&share| share >= 1.0).unwrap_or(0);
        }
        (self.largest, self.sum) = (overall, earlier * self.sum + new * f64::from(sum));
        [earlier, new]
    }

    fn log_sum_exp(&self) -> f64 {
        f64::from(self.largest) + self.sum.ln()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_of_any_length_give_what_the_definitions_do() {
        let logits =
            [1.3, 1.4].map(|rate| (0..50).map(move |token| 9.0 * (rate * token as f32).sin()));
        let logits = logits.map(Vec::from_iter);
        let [p, q] = logits.each_ref().map(|logits| {
            let total: f64 = logits.iter().map(|&logit| f64::from(logit).exp()).sum();
            logits.iter().map(|&logit| f64::from(logit).exp() / total).collect::<Vec<_>>()
        });
        let kl: f64 = p.iter().zip(&q).map(|(p, q)| p * (p / q).ln()).sum();
        let argmax = |all: &[f64]| (0..50).max_by(|&a, &b| all[a].total_cmp(&all[b])).unwrap();
        for len in [1, 7, 50] {
            let mut comparison = Divergence::new(23);
            let [mut reference, mut candidate] = logits.clone();
            for (part, both) in reference.chunks_mut(len).zip(candidate.chunks_mut(len)).enumerate()
            {
                comparison.add(part * len, both.into());
            }
            let found = comparison.measures();
            assert!((found.kl - kl).abs() < 1e-5, "{} is not {kl}", found.kl);
            assert!(
                (found.losses[0] + p[23].ln()).abs() + (found.losses[1] + q[23].ln()).abs() < 1e-5
            );
            assert_eq!(
                comparison.predictions.map(|prediction| prediction.argmax),
                [argmax(&p), argmax(&q)]
            );
        }
    }
}
