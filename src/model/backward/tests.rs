//! Tests of the backward pass against finite differences and measured KL divergence.

use super::*;
use crate::checkpoint::Checkpoint;
use crate::element::random_bits;
use crate::model::divergence::Divergence;
use crate::model::gemm::Precision;
use crate::progress::Monitor;

const LEN: usize = 20;

fn noise(like: &Matrix, seed: u64) -> Matrix {
    let value = |index| random_bits(seed << 32 | index as u64) as i64 as f32 / 9e18;
    Matrix::from_values(like.rows(), (0..like.values.len()).map(value).collect())
}

fn for_every_family(check: impl Fn(&str, &Backward<'_, '_>)) {
    let monitor = Monitor::silent();
    let gemm = Gemm { precision: Precision::F32, monitor: &monitor };
    let names = Checkpoint::open("fixtures/models/logits.safetensors").unwrap();
    for name in names.tensors().iter().map(|tensor| tensor.name()) {
        let mut network = Network::at(format!("fixtures/models/{name}"));
        // Some gate values would be within a step of their clamp, where there is no derivative.
        network.config.gate_limit = f32::INFINITY;
        check(name, &Backward { network: &network, sequence_len: LEN, unscored: 0, gemm });
    }
}

fn embedded(pass: &Backward<'_, '_>, sequences: usize) -> Matrix {
    let tokens: Vec<_> = (0..sequences * LEN).map(|at| (at * at % 283) as u32).collect();
    pass.network.embed(&tokens).unwrap()
}

#[test]
fn gradients_match_finite_differences_of_the_forward_pass() {
    for_every_family(|name, pass| {
        let stream = embedded(pass, 2);
        let grad_hidden = noise(&stream, 1);
        let trace = pass.trace(stream.clone()).unwrap();
        let gradients = pass.run(trace, grad_hidden.clone(), &mut |_| Ok(())).unwrap();
        let step = 2e-4 * stream.amax();
        let usual = step * (dot(&gradients.values, &gradients.values) / 3.0).sqrt();
        let after = |direction: &Matrix, step: f32| {
            let mut moved = stream.clone();
            moved.add_scaled(direction, step);
            dot(&pass.trace(moved).unwrap().hidden.values, &grad_hidden.values)
        };
        let error_along = |direction: Matrix| {
            let [above, between, below] = [step, 0.0, -step].map(|step| after(&direction, step));
            let found = step * dot(&gradients.values, &direction.values);
            // A step that gives a token other experts is a jump, whose quotient means nothing.
            let is_smooth = (above + below - 2.0 * between).abs() < 0.1 * usual;
            is_smooth.then(|| (found - (above - below) / 2.0).abs() / usual)
        };
        let directions = (2..20).map(|seed| noise(&stream, seed));
        let mut errors: Vec<_> = directions.filter_map(error_along).take(3).collect();
        errors.sort_by(f32::total_cmp);
        assert!(errors[1] < 0.002 && errors[2] < 0.01, "{name}: {errors:?}");
    });
}

#[test]
fn the_gradients_of_the_head_predict_the_divergence() {
    for_every_family(|name, pass| {
        let hidden = noise(&Matrix::zeros(embedded(pass, 1).rows(), 1000), 1);
        let change = noise(&hidden, 2);
        let head = pass.network.weights.head().unwrap();
        let parts = [head.part(0..100), head.part(100..head.outputs())];
        let gradients = pass.backward_head(&parts, &hidden, |_, _| ()).unwrap();
        let effect =
            |token| (0.2 * dot(gradients.column(token), change.column(token))).powi(2) / 2.0;
        let predicted: f32 = (0..hidden.columns()).map(effect).sum();

        let mut moved = hidden.clone();
        moved.add_scaled(&change, 0.2);
        let [mut before, mut after] =
            [&hidden, &moved].map(|states| pass.network.logits(&head, states, pass.gemm).unwrap());
        let both =
            before.values.chunks_mut(head.outputs()).zip(after.values.chunks_mut(head.outputs()));
        let divergence = |both: (&mut [f32], &mut [f32])| {
            let mut comparison = Divergence::new(0);
            comparison.add(0, both.into());
            comparison.measures().kl
        };
        let found: f64 = both.map(divergence).sum();
        assert!(
            (f64::from(predicted) / found - 1.0).abs() < 0.15,
            "{name}: {predicted}, not {found}"
        );
    });
}
