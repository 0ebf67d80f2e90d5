//! The native layout, whose version 1 every release must open.

use microscale::ndarray::Axis;
use microscale::{Checkpoint, Format, MxTensor, Quantizer, TensorFactor};

use crate::support::*;

/// One of each format, block length, axis and kind of global scale.
fn tensors() -> Vec<(String, MxTensor)> {
    let values = random(&[2, 3, 40], 1);
    let quantize =
        |format, axis| Quantizer::new(format).block_axis(Axis(axis)).quantize(&values).unwrap();
    let formats = Format::ALL
        .iter()
        .copied()
        .chain([16, 64, 128].map(|len| Format::MXFP4.with_block_len(len).unwrap()));
    let stacked =
        quantize(Format::NVFP4, 2).with_factors([3.0, 2688.0].map(TensorFactor::Divide)).unwrap();
    let special =
        [("first axis".into(), quantize(Format::MXFP6_E3M2, 0)), ("a factor each".into(), stacked)];
    formats.map(|format| (format.to_string(), quantize(format, 2))).chain(special).collect()
}

#[test]
fn a_saved_file_opens_whole() {
    let scene = Scene::empty();
    let tensors = tensors();
    microscale::save(&scene.out, tensors.iter().map(|(name, tensor)| (name, tensor))).unwrap();
    let checkpoint = scene.output();
    assert_eq!(checkpoint.tensors().len(), tensors.len());
    for (name, tensor) in &tensors {
        assert_eq!(&checkpoint.tensor(name).unwrap(), tensor);
        assert_eq!(checkpoint.array(name).unwrap(), tensor.dequantize::<f32>());
    }
}

/// The expected values come from the decoder in SPEC.md, so the quantizer is free to change.
#[test]
fn what_version_1_wrote_opens_whole() {
    let open = |path: &str| Checkpoint::open(format!("fixtures/{path}")).unwrap();
    let [file, file_values] = ["native/v1.safetensors", "frozen/native.safetensors"].map(open);
    assert_eq!(names_of(&file).len(), names_of(&file_values).len());
    for name in names_of(&file_values) {
        assert_eq!(file.array(&name).unwrap(), file_values.array(&name).unwrap(), "{name}");
    }

    let [model, quantized_values, source] =
        ["released/v1", "frozen/released.safetensors", "models/qwen3"].map(open);
    assert_eq!(names_of(&model), names_of(&source));
    for name in names_of(&source) {
        let expected = quantized_values.array(&name).or_else(|_| source.array(&name));
        assert_eq!(model.array(&name).unwrap(), expected.unwrap(), "{name}");
    }
}

#[test]
fn a_newer_version_is_refused() {
    let scene = Scene::empty();
    scene.write(
        "model.safetensors",
        with_header(r#"{"__metadata__": {"microscale.version": "2"}}"#, &[]),
    );
    assert_fails(scene.open(), &["version 2", "upgrade"]);
}

#[test]
fn a_global_scale_that_could_not_be_read_again_is_not_saved() {
    use TensorFactor::{Divide, Multiply};

    let scene = Scene::empty();
    let tensor = &tensors().pop().unwrap().1;
    for factor in [Divide(0.0), Divide(1e-45), Divide(f32::INFINITY), Multiply(f32::NAN)] {
        let spoilt = tensor.clone().with_factors([factor]).unwrap();
        assert_fails(microscale::save(&scene.out, [("w", &spoilt)]), &["`w`", "factor"]);
        assert!(scene.neighbours().is_empty());
    }
}
