//! Tensors that the caller has quantized.

use microscale::ndarray::{ArrayD, Axis};
use microscale::{
    Checkpoint, Format, Layout, MxTensor, Plan, Quantizer, Recipe, Target, WarningCode, compare,
};

use crate::support::*;

/// Values that rounding the source would never give. All share NVFP4's factor.
fn other_than(source: &Checkpoint, name: &str, format: Format, axis: usize) -> MxTensor {
    let values = random(source.info(name).unwrap().shape(), name.bytes().map(u64::from).sum());
    Quantizer::new(format).tensor_amax(2688.0).block_axis(Axis(axis)).quantize(&values).unwrap()
}

#[test]
fn given_tensors_reach_every_layout_as_they_are_however_it_moves_their_rows() {
    for model in ["llama", "mixtral", "granitemoe", "gpt_oss"] {
        let scene = fit_for_gguf(model);
        let source = scene.open().unwrap();
        let native = Target::new(scene.path("native")).layout(Layout::NATIVE);
        scene.quantize_to(native, Format::MXFP4).unwrap();
        let rounded = Checkpoint::open(scene.path("native")).unwrap();
        let is_wanted = |name: &str| model != "gpt_oss" || name.contains("experts");
        let packed = rounded.tensors().iter().filter(|info| is_wanted(info.name()));
        let axes: Vec<_> =
            packed.filter_map(|info| Some((info.name(), info.block_axis()?))).collect();
        assert!(!axes.is_empty());

        for (out, format) in [
            ("folder", Format::MXFP4),
            ("a.gguf", Format::MXFP4),
            ("b.gguf", Format::MXINT8),
            ("other", Format::NVFP4),
        ] {
            let given = axes
                .iter()
                .map(|&(name, axis)| (name, other_than(&source, name, format, axis.index())));
            let given: Vec<_> = given.collect();
            let add = |recipe: Recipe, (name, entry): &(&str, MxTensor)| {
                recipe.tensor(*name, entry.clone())
            };
            scene
                .quantize_to(scene.path(out), given.iter().fold(Recipe::new(format), add))
                .unwrap();

            let written = Checkpoint::open(scene.path(out)).unwrap();
            let dense = scene.path(&format!("{out}-dense"));
            Plan::dequantize_to_transformers(&written, &dense, Some(microscale::DenseType::F32))
                .unwrap()
                .run()
                .unwrap();
            let dense = Checkpoint::open(dense).unwrap();
            for (name, entry) in &given {
                assert_eq!(
                    dense.array(name).unwrap(),
                    entry.dequantize::<f32>(),
                    "{model} {out} {name}"
                );
            }
        }
    }
}

#[test]
fn the_others_are_rounded_with_a_warning_and_errors_are_against_the_source() {
    let scene = Scene::copy_of(LLAMA);
    scene.write("README.md", "# A model\n");
    let source = scene.open().unwrap();
    let given = other_than(&source, UP, Format::MXFP4, 1);
    let report = scene.quantize(Recipe::new(Format::MXFP4).tensor(UP, given)).unwrap();
    assert!(report.warning_codes.contains(&WarningCode::NotCalibrated));
    let card = std::fs::read_to_string(scene.out.join("README.md")).unwrap();
    assert!(card.contains("1 of the tensors as they were given") && !card.contains("up_proj"));

    let reported = report.tensors.iter().find(|entry| entry.name == UP).unwrap().error.unwrap();
    let measured = compare(&source, &scene.output()).unwrap();
    let measured = measured.tensors.iter().find(|entry| entry.name == UP).unwrap().error;
    assert!(reported.snr_db() < 0.0 && (reported.snr_db() - measured.snr_db()).abs() < 1e-3);
}

#[test]
fn a_tensor_that_cannot_be_written_as_it_is_is_refused() {
    let scene = Scene::copy_of(LLAMA);
    let source = scene.open().unwrap();
    let with = |name: &str, tensor| Recipe::new(Format::MXFP4).tensor(name, tensor);
    let good = other_than(&source, UP, Format::MXFP4, 1);
    let nans = ArrayD::from_elem(good.shape(), f32::NAN);
    let gate = UP.replace("up_", "gate_");
    let wider_gate = other_than(&source, &gate, Format::MXFP8_E4M3, 1);

    let cases = [
        (with("mlp.up_proj", good.clone()), "has no tensor"),
        (with(UP, good.slice_outer(0..3).unwrap()), "was given with shape [3, 64]"),
        (with(UP, other_than(&source, UP, Format::MXFP4, 0)), "along axis 1, not 0"),
        (with(UP, good.clone()).keep("*.up_proj"), "it stays dense"),
        (with(UP, good).tensor(gate, wider_gate), "makes it mxfp8-e4m3"),
        (with(UP, Quantizer::new(Format::MXFP4).quantize(&nans).unwrap()), "NaN or infinite"),
    ];
    for (recipe, words) in cases {
        assert_fails(scene.quantize(recipe), &["up_proj", words]);
        assert!(scene.neighbours().is_empty());
    }
}

#[test]
fn work_on_other_given_tensors_is_not_resumed() {
    let scene = Scene::copy_of(LLAMA);
    let source = scene.open().unwrap();
    let target = Target::new(&scene.out).resumable();
    let plan = |seed| {
        let values = random(source.info(UP).unwrap().shape(), seed);
        let given = Quantizer::new(Format::MXFP4).quantize(&values).unwrap();
        Plan::quantize(&source, target.clone(), Recipe::new(Format::MXFP4).tensor(UP, given))
            .unwrap()
    };
    let stopped = plan(1).run_with(|progress| match 2 * progress.done > progress.total {
        true => std::ops::ControlFlow::Break(()),
        false => std::ops::ControlFlow::Continue(()),
    });
    assert_fails(stopped, &["cancelled"]);
    assert_fails(plan(2).run(), &["other options"]);
}

#[test]
fn a_tensor_that_the_layout_holds_only_dense_is_refused_with_a_way_out() {
    let scene = with_tokenizer("gpt_oss");
    let name = "model.layers.0.self_attn.o_proj.weight";
    let given = other_than(&scene.open().unwrap(), name, Format::MXFP4, 1);
    let recipe = Recipe::new(Format::MXFP4).tensor(name, given);
    assert_fails(scene.quantize(recipe.clone()), &[name, "only experts", "native"]);
    scene.quantize_to(Target::new(&scene.out).layout(Layout::NATIVE), recipe).unwrap();
}
