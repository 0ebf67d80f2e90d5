//! Calibrating one weight from statistics that the caller has gathered.

use microscale::model::Solver;
use microscale::ndarray::{Array2, Ix2, s};
use microscale::{Format, MxTensor, Quantizer};

use crate::support::*;

fn matrix(rows: usize, columns: usize, seed: u64) -> Array2<f32> {
    random(&[rows, columns], seed).into_dimensionality().unwrap()
}

/// Inputs whose 70 channels are mixtures of 12, so that errors can cancel.
fn inputs() -> Array2<f32> {
    matrix(300, 12, 1).dot(&matrix(12, 70, 2))
}

fn error(tensor: &MxTensor, x: &Array2<f32>, targets: &Array2<f32>) -> f32 {
    let weight = tensor.dequantize::<f32>().into_dimensionality::<Ix2>().unwrap();
    (x.dot(&weight.t()) - targets).pow2().sum()
}

#[test]
fn it_beats_rounding_in_every_format_with_the_same_bytes_on_any_threads() {
    let x = inputs();
    let weight = matrix(37, 70, 3);
    let hessian = x.t().dot(&x);
    let targets = x.dot(&weight.t());
    for &format in Format::ALL {
        let quantizer = Quantizer::new(format);
        let solve = || Solver::new(&hessian).unwrap().quantize(quantizer, &weight, None).unwrap();
        let solved = on_threads(1, solve);
        let rounded = quantizer.quantize(&weight).unwrap();
        assert_eq!(solved, on_threads(3, solve));
        assert!(error(&solved, &x, &targets) < error(&rounded, &x, &targets) / 3.0, "{format}");
    }
}

#[test]
fn a_residual_correlation_moves_the_outputs_to_their_targets() {
    let x = inputs();
    let weight = matrix(5, 70, 3);
    let targets = x.dot(&weight.t()) * 1.25;
    let correlation = (&targets - x.dot(&weight.t())).t().dot(&x);
    let mut solver = Solver::new(&x.t().dot(&x)).unwrap();
    let [aimed, plain] = [Some(&*correlation), None].map(|correlation| {
        let tensor = solver.quantize(Quantizer::new(Format::MXINT8), &weight, correlation);
        error(&tensor.unwrap(), &x, &targets)
    });
    assert!(aimed < plain / 100.0, "{aimed} against {plain}");
}

#[test]
fn bad_statistics_are_refused_and_dead_inputs_are_not() {
    let quantizer = Quantizer::new(Format::MXFP4);
    let weight = matrix(3, 32, 1);
    assert_fails(Solver::new(&weight), &["[3, 32]", "square"]);
    assert_fails(Solver::new(&Array2::from_elem((2, 2), f32::NAN)), &["Hessian", "NaN"]);

    let mut solver = Solver::new(&Array2::zeros((32, 32))).unwrap();
    let narrow = weight.slice(s![.., ..31]);
    assert_fails(solver.quantize(quantizer, &narrow, None), &["weights", "[3, 31]"]);
    assert_fails(
        solver.quantize(quantizer, &weight, Some(&narrow)),
        &["residual correlations", "[3, 31]"],
    );
    assert_fails(solver.quantize(quantizer, &(&weight / 0.0), None), &["weights", "infinite"]);
    let solved = solver.quantize(quantizer, &weight, None).unwrap().dequantize::<f32>();
    assert!((solved - &weight).iter().all(|error| error.abs() <= 0.25));
    let none = solver.quantize(quantizer, &Array2::zeros((0, 32)), None);
    assert_eq!(none.unwrap().shape(), [0, 32]);
}
