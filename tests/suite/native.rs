//! The native layout, whose version 1 every release must open.

use microscale::ndarray::Axis;
use microscale::{Checkpoint, Format, Layout, MxTensor, Quantizer, Recipe, Target, TensorFactor};

use crate::support::*;

const FROZEN: &str = "fixtures/native/v1.safetensors";

/// What the frozen file was saved from.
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
fn saved_and_frozen_files_open_whole() {
    let scene = Scene::empty();
    let tensors = tensors();
    microscale::save(&scene.out, tensors.iter().map(|(name, tensor)| (name, tensor))).unwrap();
    for checkpoint in [scene.output(), Checkpoint::open(FROZEN).unwrap()] {
        assert_eq!(checkpoint.tensors().len(), tensors.len());
        for (name, tensor) in &tensors {
            assert_eq!(&checkpoint.tensor(name).unwrap(), tensor);
            assert_eq!(checkpoint.array(name).unwrap(), tensor.dequantize::<f32>());
        }
    }
}

#[test]
fn a_sharded_model_that_version_1_wrote_opens_whole() {
    let scene = Scene::copy_of("fixtures/models/qwen3");
    let recipe = Recipe::new(Format::NVFP4)
        .set("*.0.mlp.*", Format::MXFP6_E3M2)
        .set("*.o_proj", Format::MXINT8)
        .set("*embed_tokens", Format::MXFP4);
    scene.quantize_to(Target::new(&scene.out).layout(Layout::NATIVE), recipe).unwrap();
    let frozen = Checkpoint::open("fixtures/released/v1").unwrap();
    let fresh = scene.output();
    assert_eq!(names_of(&frozen), names_of(&scene.open().unwrap()));
    for name in names_of(&frozen) {
        assert_eq!(frozen.tensor(&name).ok(), fresh.tensor(&name).ok());
        assert_eq!(frozen.array(&name).unwrap(), fresh.array(&name).unwrap());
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
fn a_factor_that_could_not_be_read_again_is_not_saved() {
    use TensorFactor::{Divide, Multiply};

    let scene = Scene::empty();
    let tensor = &tensors().pop().unwrap().1;
    for factor in [Divide(0.0), Divide(1e-45), Divide(f32::INFINITY), Multiply(f32::NAN)] {
        let spoilt = tensor.clone().with_factors([factor]).unwrap();
        assert_fails(microscale::save(&scene.out, [("w", &spoilt)]), &["`w`", "factor"]);
        assert!(scene.neighbours().is_empty());
    }
}
